"""Replays a Mooncake trace through routers' policies and nodes' schedulers, and compares hit rates.

python scripts/bench_routing.py mooncake_conversation.jsonl

Only the GPUs and the links are simulated: each prefiller computes what it lacks at a fixed rate, in order of
arrival, and copies and pulls take no time. Routers take turns, and hear the nodes' reports twice a second.
"""

import argparse
import json
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kv_messenger import KvKind
from kvbaton.core.blocks import Block
from kvbaton.core.config import positive, whole
from kvbaton.core.sampling import Sampling
from kvbaton.router.routing.placement import Placement, place
from kvbaton.router.routing.policy import POLICIES, NodeLoad, Policy
from kvbaton.router.routing.prefixes import HashedPrompt
from kvbaton.scheduler import sequence
from kvbaton.scheduler.cache_log import CacheLog
from kvbaton.scheduler.host_tier import TierSize
from kvbaton.scheduler.prefix import PageHashes
from kvbaton.scheduler.scheduler import Scheduler
from kvbaton.wire.v1.node_pb2 import LoadReport

PAGE = 512
"""The tokens that one of the trace's hash ids stands for. Smaller pages would find nothing more."""
REPORT_SECONDS = 0.5


class Prefiller:
    def __init__(self, cache_tokens: int, host_tokens: int, rate: float) -> None:
        self.computed = self.pulled = 0
        self.log = CacheLog()
        self.scheduler = Scheduler(
            num_pages=cache_tokens // PAGE,
            page_size=PAGE,
            max_num_seqs=1,
            max_num_batched_tokens=1 << 30,
            log=self.log,
        )
        if host_tokens:
            self.scheduler.add_host_tier({KvKind.FULL: TierSize(host_tokens // PAGE, 1)}, 0, float)
        self.queue: deque[tuple[float, int, Placement[NodeLoad]]] = deque()
        """When each prompt will be done, the tokens that it takes, and its router's record of it."""
        self._rate = rate

    def advance(self, now: float) -> None:
        while self.queue and self.queue[0][0] <= now:
            self.queue.popleft()[2].release()

    def prefill(
        self,
        now: float,
        tokens: list[int],
        hashes: PageHashes,
        placement: Placement[NodeLoad],
        holder: "Prefiller | None",
    ) -> float:
        """Returns the seconds until it is done."""
        scheduler = self.scheduler
        fitting = tokens[: scheduler.num_pages * PAGE]
        job = sequence.Sequence(
            tokens=fitting, prompt_length=len(fitting), sampling=Sampling(max_tokens=0), hashes=hashes.copy()
        )
        if holder:
            held = holder.scheduler.cache.count_held(job) * PAGE
            job.pull = sequence.Pull(held, held)
        scheduler.add(job)
        while not scheduler.admit():
            self._copy()
        if job.pull:
            scheduler.received(job, complete=True)
            self.pulled += job.num_computed_tokens - job.num_cached_tokens
        self.computed += (missing := len(tokens) - job.num_computed_tokens)
        scheduler.commit(scheduler.schedule(), tokens=[])
        scheduler.finish(job)
        self._copy()
        done = (self.queue[-1][0] if self.queue else now) + missing / self._rate
        self.queue.append((done, missing, placement))
        return done - now

    def _copy(self) -> None:
        while copies := self.scheduler.take_copies():
            for copy in copies:
                self.scheduler.copied(copy.number)


class Replay:
    def __init__(
        self, policy: str, count: int, cache_tokens: int, rate: float, host_tokens: int = 0, routers: int = 1
    ) -> None:
        """Only `cache-aware` is given the pulls, so that the others show what routing alone would lose."""
        self._nodes = [Prefiller(cache_tokens, host_tokens, rate) for _ in range(count)]
        capacity = max(cache_tokens, host_tokens)
        self._routers = deque(
            (Policy(policy), [NodeLoad(capacity) for _ in range(count)]) for _ in range(routers)
        )
        self._pulls = policy == "cache-aware"
        self._tokens = 0
        self._reported_at = 0.0
        self.waits: list[float] = []

    def send(self, now: float, prompt: HashedPrompt, hashes: PageHashes) -> None:
        while len(self._nodes) > 1 and self._reported_at + REPORT_SECONDS <= now:
            self._reported_at += REPORT_SECONDS
            self._report(self._reported_at)
        for node in self._nodes:
            node.advance(now)
        self._routers.rotate()
        policy, views = self._routers[0]
        placement = place(
            policy, NodeLoad(), 0, views, prompt, is_fixed=True, holders=views if self._pulls else ()
        )
        assert placement.prefiller
        holder = self._nodes[views.index(placement.holder)] if placement.holder else None
        node = self._nodes[views.index(placement.prefiller)]
        self.waits.append(node.prefill(now, list(prompt.tokens), hashes, placement, holder))
        self._tokens += len(prompt.tokens)

    @property
    def hit_rate(self) -> float:
        return 1 - sum(node.computed for node in self._nodes) / self._tokens

    @property
    def pulled_share(self) -> float:
        return sum(node.pulled for node in self._nodes) / self._tokens

    @property
    def imbalance(self) -> float:
        """The most tokens that a node computed, over the mean."""
        computed = [node.computed for node in self._nodes]
        return max(computed) / statistics.mean(computed)

    def _report(self, now: float) -> None:
        for index, node in enumerate(self._nodes):
            node.advance(now)
            for _, views in self._routers:
                view = views[index]
                view.take_report(LoadReport(backlog_tokens=sum(count for _, count, _ in node.queue)))
                view.cache.take_report(node.log.report(view.cache.cursor))


def read(path: Path) -> Iterator[tuple[float, list[int]]]:
    """Each request's arrival in seconds, and tokens that share what its hash ids share."""
    for line in filter(str.strip, path.read_text("utf-8-sig").splitlines()):
        row, tokens = json.loads(line), []
        for block in row["hash_ids"]:
            tokens += [block] * PAGE
        yield row["timestamp"] / 1000, tokens[: row["input_length"]]


def compare(
    trace: Iterable[tuple[float, list[int]]],
    count: int,
    sizes: Sequence[int],
    rate: float,
    host_tokens: int = 0,
    routers: int = 1,
) -> dict[int, dict[str, Replay]]:
    """By a node's cache size, then by policy. "pooled" is one node with all of the speed, and with
    a cache as large as the nodes' larger tiers together."""
    replays = {
        size: {"pooled": Replay("round-robin", 1, max(size, host_tokens) * count, rate * count)}
        | {policy: Replay(policy, count, size, rate, host_tokens, routers) for policy in POLICIES}
        for size in sizes
    }
    for now, tokens in trace:
        prompt, hashes = HashedPrompt(tokens), PageHashes(PAGE, block=Block.root(b""))
        hashes.of_prompt(tokens)
        for by_policy in replays.values():
            for replay in by_policy.values():
                replay.send(now, prompt, hashes)
    return replays


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--prefillers", type=positive, default=4)
    parser.add_argument("--rate", type=positive, default=20_000, help="tokens/s that a prefiller computes")
    sizes = [250_000, 500_000, 1_000_000, 2_000_000, 8_000_000]
    parser.add_argument("--cache-tokens", type=positive, nargs="+", default=sizes, help="of each prefiller")
    parser.add_argument("--host-tokens", type=whole, default=0, help="of each prefiller's host tier")
    parser.add_argument("--routers", type=positive, default=1)
    arguments = parser.parse_args()
    try:
        replays = compare(
            read(arguments.trace),
            arguments.prefillers,
            arguments.cache_tokens,
            arguments.rate,
            arguments.host_tokens,
            arguments.routers,
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read {arguments.trace} as a Mooncake trace: {error!r}")
    print("cache tokens  policy       hit rate  of pooled  pulled  busiest/mean  mean wait  p99 wait")
    for size, by_policy in replays.items():
        for policy, replay in by_policy.items():
            share, waits = replay.hit_rate / (by_policy["pooled"].hit_rate or 1), sorted(replay.waits)
            print(
                f"{size:12,}  {policy:11}  {replay.hit_rate:8.1%}  {share:8.2f}x  {replay.pulled_share:6.1%}"
                f"  {replay.imbalance:11.2f}x  {statistics.mean(waits):7.2f} s"
                f"  {waits[len(waits) * 99 // 100]:6.2f} s"
            )


if __name__ == "__main__":
    main()
