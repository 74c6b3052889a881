"""Simulates the goodput of placement beside tuned colocated nodes and the best fixed split, on ten nodes.

python scripts/bench_placement.py MODEL --azure azure_conv.csv --mooncake mooncake.jsonl --shifting
"""

import argparse
import random
from dataclasses import replace
from pathlib import Path

from kvbaton.bench.slo import Latencies, describe_slo
from kvbaton.bench.trace import Arrival, read_trace
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.plan.command import SEARCH_NODES, SEARCH_REQUESTS, find_profile, make_setup
from kvbaton.plan.search import Search

SLOS = {
    "azure": [Latencies(ttft=1, itl=0.015), Latencies(ttft=1, itl=0.05)],
    "mooncake": [Latencies(ttft=5, itl=0.025), Latencies(ttft=5, itl=0.1)],
    "shifting": [Latencies(ttft=1, itl=0.015)],
}
PHASES = [(4000, 100), (200, 1000)]
"""The mean tokens of a prompt and of an answer. Each varies by a half either way."""


def shifting_load(count: int) -> list[Arrival]:
    """A phase is 15% of the requests, so the search compares the waits of two like phases."""
    rng, now, arrivals = random.Random(0), 0.0, []
    for index in range(count):
        prompt, answer = (
            round(mean * rng.uniform(0.5, 1.5)) for mean in PHASES[int(index / count / 0.15) % 2]
        )
        arrivals.append(Arrival(now, prompt, answer))
        now += rng.expovariate(1)
    return arrivals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--profile", type=Path)
    parser.add_argument("--azure", type=Path)
    parser.add_argument("--mooncake", type=Path)
    parser.add_argument("--shifting", action="store_true", help="between long prompts and long answers")
    parser.add_argument("--delivery-us", type=float, default=0, help="that steps leave for each token")
    arguments = parser.parse_args()
    model = Checkpoint(arguments.model).config
    profile = find_profile(arguments.profile, model)
    setup = replace(make_setup(model, profile, 400), delivery_seconds=arguments.delivery_us / 1e6)
    loads = {"shifting": shifting_load(2 * SEARCH_REQUESTS)} if arguments.shifting else {}
    for name in ("azure", "mooncake"):
        if path := getattr(arguments, name):
            first = read_trace(path)[:SEARCH_REQUESTS]
            loads[name] = [
                each for each in first if each.prompt_tokens + each.output_tokens <= profile.max_model_len
            ]
    for name, arrivals in loads.items():
        for slo in SLOS[name]:
            search = Search(setup, arrivals, slo, 0.9, SEARCH_NODES, precision=1.01)
            colocated, split, placed = search.colocated(), search.best_split(), search.placed()
            print(
                f"{name}, {describe_slo(slo.milliseconds)}: "
                f"colocated {colocated.rate:.1f} ({colocated.deployment.step_tokens} tokens a step), "
                f"split {split.rate:.1f} ({split.deployment.prefillers} prefillers), "
                f"placed {placed.rate:.1f} ({placed.deployment.prefillers} at the start), "
                f"{placed.rate / max(colocated.rate, split.rate):.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()
