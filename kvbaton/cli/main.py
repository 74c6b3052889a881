"""The `kvbaton` command. A subcommand's module is imported only when it is asked for.

Each such module has `add_arguments(parser)` and `run(arguments) -> exit status`.
"""

import argparse
import importlib
import logging
import os
import select
import sys
from collections.abc import Mapping
from typing import TextIO

from fabric_lib import FabricError
from kvbaton.cli.settings import parse_command
from kvbaton.core import logs
from kvbaton.core.errors import StartupError
from kvbaton.core.process import uncollected

COMMANDS = {
    "serve": ("kvbaton.cli.serve", "run a whole cluster on this host"),
    "prefiller": ("kvbaton.cli.node", "run a prefill node"),
    "decoder": ("kvbaton.cli.node", "run a decode node"),
    "router": ("kvbaton.cli.router", "run the gRPC and OpenAI front door"),
    "warmup": ("kvbaton.cli.warmup", "compile a model's kernels ahead of its first start"),
    "run-batch": ("kvbaton.cli.run_batch", "answer a file of requests in OpenAI's batch format"),
    "chat": ("kvbaton.cli.chat", "talk to a running cluster in the terminal"),
    "demo": ("kvbaton.cli.demo", "stream one answer from a small cluster, and show where the time went"),
    "doctor": ("kvbaton.cli.doctor", "check GPUs, NICs and fabrics, and say what to fix"),
    "plan": ("kvbaton.plan.command", "simulate a load, and recommend how many nodes should prefill"),
    "bench serve": ("kvbaton.bench.serve", "send a trace or synthetic load to any OpenAI server"),
    "bench race": ("kvbaton.bench.race", "race running servers against their peers, case by case"),
    "bench plot": ("kvbaton.bench.plot", "draw the results of several runs side by side"),
    "bench profile": ("kvbaton.bench.profile", "measure a node's steps, for `kvbaton plan`"),
    "bench decode": ("kvbaton.bench.decode", "measure decode steps and the GPU's idle time"),
    "bench fabric": ("kvbaton.bench.fabric", "measure one-sided writes by page size"),
}


def parse(argv: list[str], environment: Mapping[str, str]) -> argparse.Namespace:
    for command, (module_name, summary) in COMMANDS.items():
        words = command.split()
        if argv[: len(words)] == words:
            parser = argparse.ArgumentParser(prog=f"kvbaton {command}", description=summary)
            module = importlib.import_module(module_name)
            module.add_arguments(parser)
            parser.set_defaults(run=module.run, command=command, enable_log_requests=False)
            parser.add_argument(
                "--log-format", choices=logs.FORMATS, default="text", help="of stderr (default: %(default)s)"
            )
            try:
                return parse_command(parser, argv[len(words) :], environment)
            except StartupError as error:
                parser.exit(2, f"{parser.prog}: error: {error}\n")
    return _overview().parse_args(argv)  # It exits, with help or an error.


def main(argv: list[str] | None = None) -> int:
    with uncollected():
        arguments = parse(sys.argv[1:] if argv is None else argv, os.environ)
    logs.configure(arguments.command, arguments.log_format, log_requests=arguments.enable_log_requests)
    try:
        return int(arguments.run(arguments))
    except (StartupError, FabricError) as error:
        if arguments.log_format == "json":
            logging.getLogger(__name__).error("%s", error)
        else:
            print(f"kvbaton {arguments.command}: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        if not _has_lost_its_reader(sys.stdout):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes it again at exit.
        return 141


def _has_lost_its_reader(output: TextIO) -> bool:
    """As under `| head`, and unlike a socket that broke."""
    poll = select.poll()
    poll.register(output, select.POLLERR)
    return bool(poll.poll(0))


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kvbaton", description="Disaggregated LLM serving.")
    groups = {"": parser.add_subparsers(required=True, metavar="COMMAND")}
    for command, (_, summary) in COMMANDS.items():
        group, _, name = command.rpartition(" ")
        if group not in groups:
            outer = groups[""].add_parser(group, help="run a benchmark")
            groups[group] = outer.add_subparsers(required=True, metavar="BENCHMARK")
        groups[group].add_parser(name, help=summary)
    return parser
