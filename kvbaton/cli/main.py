"""The `kvbaton` command. A subcommand's module is imported only when it is asked for.

Each such module has `add_arguments(parser)` and `run(arguments) -> exit status`.
"""

import argparse
import importlib
import logging
import sys

from fabric_lib import FabricError
from kvbaton.errors import StartupError

COMMANDS = {
    "serve": ("kvbaton.cli.serve", "run a whole cluster on this host"),
    "prefiller": ("prefiller.main", "run a prefill node"),
    "decoder": ("decoder.main", "run a decode node"),
    "router": ("kvbaton.cli.router", "run the gRPC and OpenAI front door"),
    "demo": ("kvbaton.cli.demo", "stream one answer from a small cluster, and show where the time went"),
    "doctor": ("kvbaton.cli.doctor", "check GPUs, NICs and fabrics, and say what to fix"),
    "bench serve": ("kvbaton.bench.serve", "send a trace or synthetic load to any OpenAI server"),
    "bench plot": ("kvbaton.bench.plot", "draw the results of several runs side by side"),
    "bench decode": ("kvbaton.bench.decode", "measure decode steps and the GPU's idle time"),
    "bench fabric": ("kvbaton.bench.fabric", "measure one-sided writes by page size"),
}


def _parser(argv: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvbaton", description="Disaggregated LLM serving.")
    groups = {"": parser.add_subparsers(required=True, metavar="COMMAND")}
    for command, (module_name, summary) in COMMANDS.items():
        group, _, name = command.rpartition(" ")
        if group not in groups:
            outer = groups[""].add_parser(group, help="run a benchmark")
            groups[group] = outer.add_subparsers(required=True, metavar="BENCHMARK")
        subparser = groups[group].add_parser(name, help=summary, description=summary)
        if argv[: len(command.split())] == command.split():
            module = importlib.import_module(module_name)
            module.add_arguments(subparser)
            subparser.set_defaults(run=module.run, command=command)
    return parser


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = _parser(argv).parse_args(argv)
    logging.basicConfig(
        format=f"%(asctime)s {arguments.command} %(levelname)s %(message)s", datefmt="%H:%M:%S"
    )
    for package in ("kvbaton", "prefiller", "decoder", "kv_messenger", "fabric_lib"):
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        return int(arguments.run(arguments))
    except (StartupError, FabricError) as error:
        print(f"kvbaton {arguments.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
