"""What speculation costs and gains.

python scripts/bench_speculation.py cost SHAPE     # step times with a random one-layer head
python scripts/bench_speculation.py acceptance     # real models
"""

import argparse
import json
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import uvloop

from kvbaton.bench.decode import Load
from kvbaton.bench.private_cluster import private_cluster, read_metrics
from kvbaton.client import Client

EAGLE_VOCABULARY = 32000
"""As in the published heads."""
CODE = """def mean(values):
    total = 0
    for value in values:
        total = total + value
    return total / len(values)
"""
TASKS = {
    "open questions": ["Why is the sky blue?", "Write a short story about a lighthouse."],
    "edits": [
        f"Rename the function to average, and change nothing else:\n\n{CODE}",
        "Fix the spelling: The quick brown fox jumpd over the lazy dog, and then it ran acros the feild "
        "to find its freinds, who were waiting by the old stone bridge near the river.",
    ],
}


@contextmanager
def decoder(model, speculation, *flags):
    flags += ("--speculative-config", json.dumps(speculation)) if speculation else ()
    with private_cluster([model, "--prefillers", "0", *flags]) as serve, Client(serve.grpc_address) as client:
        yield serve, client, client.cluster().nodes[0].metrics_url


def cost(arguments):
    """A random head is never right, which is also the worst case for the choice of the draft length."""
    raw = json.loads((Path(arguments.shape) / "config.json").read_text())
    raw |= {"num_hidden_layers": 1, "draft_vocab_size": min(EAGLE_VOCABULARY, raw["vocab_size"] - 1)}
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(raw))
        head = {"method": "eagle3", "model": folder, "num_speculative_tokens": 3}
        for name, speculation in {
            "plain": None,
            "3 drafts": head | {"adaptive": False},
            "adaptive": head,
        }.items():
            with decoder(arguments.shape, speculation, "--load-format", "dummy") as (serve, _, metrics):
                load = Load(f"http://{serve.http_address}", metrics, 1.5)
                for streams in arguments.streams:
                    for _ in range(2):  # The first lets the draft length settle.
                        reading = uvloop.run(load.measure(streams, arguments.context))
                    print(f"{name:>9}, {streams:3} streams: {reading.step_ms:.2f} ms a step", flush=True)


def acceptance(arguments):
    fixed = {"num_speculative_tokens": 3, "adaptive": False}
    methods = {
        "plain": None,
        "draft_model": fixed | {"model": arguments.draft},
        "ngram": fixed | {"method": "ngram"},
    }
    texts = {}
    for name, speculation in methods.items():
        with decoder(arguments.target, speculation) as (_, client, metrics):
            for task, questions in TASKS.items():
                before, start = read_metrics(metrics), time.perf_counter()
                for question in questions:
                    parts = client.generate(
                        [{"role": "user", "content": question}], max_tokens=80, temperature=0
                    )
                    text = "".join(part.text for part in parts)
                    assert texts.setdefault(question, text) == text, "speculation changed an answer"
                seconds, after = time.perf_counter() - start, read_metrics(metrics)
                tokens, steps, offered, accepted = (
                    after[f"{each}_total"] - before[f"{each}_total"]
                    for each in (
                        "generation_tokens",
                        "steps",
                        "spec_decode_num_draft_tokens",
                        "spec_decode_num_accepted_tokens",
                    )
                )
                print(
                    f"{name:>11}, {task}: {accepted:.0f} of {offered:.0f} drafts accepted, "
                    f"{tokens / steps:.2f} tokens a step, {tokens / seconds:.1f} tokens/s",
                    flush=True,
                )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    (command := commands.add_parser("cost")).set_defaults(run=cost)
    command.add_argument("shape", help="a folder with a config.json")
    command.add_argument("--streams", type=int, nargs="+", default=[1, 8, 32])
    command.add_argument("--context", type=int, default=1024)
    (command := commands.add_parser("acceptance")).set_defaults(run=acceptance)
    command.add_argument("--target", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    command.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parsed = parser.parse_args()
    parsed.run(parsed)
