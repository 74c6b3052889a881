"""`kvbaton demo`: streams one answer from a small cluster, and shows where the time to first token went."""

import argparse
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console
from rich.table import Table

from kvbaton.bench.private_cluster import private_cluster, read_metrics
from kvbaton.cli.demo_model import MODEL, real_model, write_tiny_model
from kvbaton.client import Client
from kvbaton.core.config import positive
from kvbaton.core.errors import RequestError, StartupError
from kvbaton.core.process import count_cores

QUESTION = "Why is the sky blue? Answer in a few sentences."
BAR_WIDTH = 24
MAX_THREADS = 8
MetricValues = dict[tuple[str, str], float]
"""By process ("router", "prefiller" or "decoder") and the metric's name without `kvbaton_`."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("question", nargs="?", default=QUESTION, help="what to ask the model")
    parser.add_argument("--max-tokens", type=positive, default=96, help="(default: %(default)s)")


def run(arguments: argparse.Namespace) -> int:
    console = Console(highlight=False, markup=False, emoji=False)
    # With one request the nodes take turns, so they need not divide the cores as they do under load.
    os.environ.setdefault("OMP_NUM_THREADS", str(min(count_cores(), MAX_THREADS)))
    with ExitStack() as stack:
        if folder := real_model():
            console.print(f"Starting a prefiller, a decoder and a router on {MODEL}.", soft_wrap=True)
            flags = []
        else:
            console.print(
                f"No model hub is in reach to provide {MODEL}, so this runs a tiny generated model instead. "
                "Its weights are random and its answer is nonsense; the cluster and the timings are real.",
                style="yellow",
                soft_wrap=True,
            )
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            write_tiny_model(folder)
            flags = ["--load-format", "dummy"]
        flags += ["--served-model-name", "demo", "--min-remote-prefill", "0"]
        serve = stack.enter_context(private_cluster([str(folder), *flags]))
        client = stack.enter_context(Client(str(serve.grpc_address)))
        try:
            _show(console, client, f"http://{serve.http_address}/metrics", arguments)
        except RequestError as error:
            raise StartupError(str(error)) from error
    return 0


def _show(console: Console, client: Client, router_metrics: str, arguments: argparse.Namespace) -> None:
    urls = {"router": router_metrics} | {node.role: node.metrics_url for node in client.cluster().nodes}
    # The first request also connects the nodes to each other, which is not what is to be shown.
    list(client.generate([0] * 40, max_tokens=4, ignore_eos=True))
    before = _read(urls)

    question = arguments.question.encode(errors="replace").decode()
    console.print(f"\n> {question}\n", style="bold")
    messages = [{"role": "user", "content": question}]
    for response in client.generate(messages, max_tokens=arguments.max_tokens, temperature=0):
        print(response.text, end="", flush=True)
    spent = {key: value - before.get(key, 0) for key, value in _read(urls).items()}

    console.print("\n", _breakdown(spent), "")
    console.print(
        f"The prefiller pushed {spent['prefiller', 'kv_sent_bytes_total'] / 1024:,.0f} KiB of KV cache "
        f"into the decoder, for a prompt of {response.usage.prompt_tokens} tokens.",
        soft_wrap=True,
    )
    if later := spent["router", "inter_token_latency_seconds_count"]:
        gap = spent["router", "inter_token_latency_seconds_sum"] / later
        console.print(f"Then came {later:.0f} more tokens, {1000 * gap:.1f} ms apart.")


def _read(urls: dict[str, str]) -> MetricValues:
    return {
        (process, name): value for process, url in urls.items() for name, value in read_metrics(url).items()
    }


def _breakdown(spent: MetricValues) -> Table:
    def seconds(process: str, name: str) -> float:
        return spent[process, f"{name}_seconds_sum"]

    total = seconds("router", "time_to_first_token")
    queue, wait, step = (seconds("decoder", name) for name in ("request_queue_time", "kv_wait", "first_step"))
    on_prefiller = {
        "  prefiller: in the queue": seconds("prefiller", "request_queue_time"),
        "  prefiller: computing and sending": seconds("prefiller", "request_prefill_time"),
        "  transfer after the last layer": seconds("prefiller", "kv_transfer_tail"),
    }
    rows = {
        "router: tokenizing, gRPC both ways": total - queue - wait - step,
        "decoder: reserving pages": queue,
        "decoder: waiting for the KV cache": wait,
        **on_prefiller,
        "decoder: the prompt's last token": step,
    }
    table = Table("Time to first token", box=None, show_footer=True, pad_edge=False)
    table.columns[0].footer = "total"
    table.add_column("ms", f"{1000 * total:.1f}", justify="right")
    table.add_column()
    for title, part in rows.items():
        bar = "#" * round(BAR_WIDTH * part / total)
        table.add_row(title, f"{1000 * part:.1f}", bar, style="dim" if title in on_prefiller else None)
    return table
