"""Kills, freezes, drains and restarts nodes at random while clients stream and cancel.

    python -m tests.cluster.chaos SECONDS [--fabric tcp] [--seed N]

Two prefillers and two decoders serve a tiny random model that drafts for itself, and one decoder is always
left. Prompts share prefixes. Every stream must equal an undisturbed run, which is itself checked against
transformers. In the second half one node of each role is only ever frozen, so that its memory, like the
router's, has time to show a leak.
"""

import argparse
import contextlib
import json
import random
import signal
import tempfile
import threading
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import psutil

from kvbaton.client import RequestError
from tests.cluster.fragile import KINDS, Answer, fragile_cluster
from tests.support.checkpoints import random_prompt, save_tiny
from tests.support.cluster import wait_until
from tests.support.oracle import Oracle

CLIENTS = 8
CANCELLED_SHARE = 0.25
SALTED_SHARE = 0.3
"""These find nothing cached, so that whole transfers go on."""
LONGEST_FREEZE = 8.0
"""Long enough to be taken for dead, some of the time."""
MAX_GROWTH_MIB = 32


class Chaos:
    def __init__(self, cluster, oracle, seed):
        self.counts = Counter()
        self._cluster, self._seed = cluster, seed
        self._over, self._spare = threading.Event(), threading.Event()
        rng, stem = random.Random(seed), random_prompt(150, seed)
        self._requests = [
            (
                stem[: rng.randint(0, 150)] + random_prompt(rng.randint(1, 150), seed),
                {"seed": index, "max_tokens": 90, "logprobs": 0} | kind,
            )
            for index, kind in enumerate(KINDS * 3)
        ]
        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = list(pool.map(lambda request: Answer().read(self._ask(*request)), self._requests))
        self.counts["drafts accepted before any harm"] = int(
            cluster.metric("decoder", "spec_decode_num_accepted_tokens_total")
        )
        self._references = [
            answer.check(oracle, *request) for answer, request in zip(answers, self._requests, strict=True)
        ]

    def run(self, seconds):
        """Returns the MiB that each survivor had after 60% of the time, and at the end."""
        cluster = self._cluster
        with ThreadPoolExecutor(CLIENTS + 2) as pool:
            tasks = [pool.submit(self._use, random.Random(f"{self._seed} {i}")) for i in range(CLIENTS)]
            tasks += [pool.submit(self._harm, nodes) for nodes in (cluster.prefillers, cluster.decoders)]
            try:
                wait(tasks, 0.5 * seconds, FIRST_EXCEPTION)
                self._spare.set()
                wait(tasks, 0.1 * seconds, FIRST_EXCEPTION)
                before = self._memory()
                wait(tasks, 0.4 * seconds, FIRST_EXCEPTION)
                after = self._memory()
            finally:
                self._over.set()
        for task in tasks:
            task.result()
        cluster.wait_until_whole().wait_until_clean()
        assert not cluster.metric("router", "num_requests_running")
        self.counts["prompts resumed"] = int(cluster.metric("router", "request_resume_total"))
        return {
            name: (size, after[name, pid]) for (name, pid), size in before.items() if (name, pid) in after
        }

    def _ask(self, prompt, options, timeout=120):
        return self._cluster.grpc.generate(prompt, timeout=timeout, **options)

    def _use(self, rng):
        while not self._over.is_set():
            index = rng.randrange(len(self._requests))
            if rng.random() < CANCELLED_SHARE:
                self._leave(index, after=rng.choice([0.01, 0.05, 0.3]) * (0.1 + rng.random()))
                continue
            prompt, options = self._requests[index]
            salt = str(rng.random()) if rng.random() < SALTED_SHARE else ""
            answer = Answer().read(self._ask(prompt, options | {"cache_salt": salt}))
            answer.check_equals(self._references[index])
            self.counts.update({"streams equal to the reference": 1, "their tokens": answer.usage[1]})
            self.counts["their prompt tokens from a cache"] += answer.cached_tokens

    def _leave(self, index, after):
        """A deadline cancels at any stage."""
        try:
            Answer().read(self._ask(*self._requests[index], timeout=after))
        except RequestError as error:
            assert error.code == grpc.StatusCode.DEADLINE_EXCEEDED, error
            self.counts["streams cancelled"] += 1

    def _harm(self, nodes):
        rng = random.Random(f"{self._seed} {nodes[0].role}")
        while not self._over.wait(rng.uniform(0.2, 2)):
            node, harm = rng.choice(nodes), rng.choice(["killed", "killed", "frozen", "frozen", "drained"])
            if node is nodes[0] and self._spare.is_set():
                harm = "frozen"
            if harm == "frozen":
                node.signal(signal.SIGSTOP)
                self._over.wait(rng.uniform(0.1, LONGEST_FREEZE))
                node.signal(signal.SIGCONT)
            else:
                if harm == "drained":
                    node.signal(signal.SIGTERM)
                    assert node.life.process.wait(60) == 0
                node.kill()
                node.start()
            self.counts[f"{node.role}s {harm}"] += 1
            self._wait_until_back(node)

    def _wait_until_back(self, node):
        def back():
            assert (code := node.life.process.poll()) is None, f"a {node.role} ended by itself, with {code}"
            status = self._cluster.status(node)
            return (status["state"], status["pid"]) == ("ready", node.life.process.pid)

        try:
            wait_until(back, seconds=60)
        except AssertionError:
            node.signal(signal.SIGABRT)  # It prints where its threads are.
            raise

    def _memory(self):
        cluster, sizes = self._cluster, {}
        lives = {
            "router": cluster.router,
            "prefiller": cluster.prefillers[0].life,
            "decoder": cluster.decoders[0].life,
        }
        for name, life in lives.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                # Not what it shares: a pool's pages count only once they have been touched.
                memory = psutil.Process(life.process.pid).memory_info()
                sizes[name, life.process.pid] = (memory.rss - memory.shared) / 2**20
        return sizes


def run_chaos(model, seconds, fabric, seed):
    drafts = json.dumps({"method": "draft_model", "model": str(model), "num_speculative_tokens": 2})
    flags = ("--fabric", fabric, "--max-num-seqs", 16, "--speculative-config", drafts)
    with fragile_cluster(model, *flags, prefillers=2, decoders=2, step_seconds=0.003) as cluster:
        chaos = Chaos(cluster, Oracle(model), seed)
        return chaos.counts, chaos.run(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seconds", type=float)
    parser.add_argument("--fabric", default="local")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = save_tiny(Path(folder), "qwen3")
        counts, memory = run_chaos(model, arguments.seconds, arguments.fabric, arguments.seed)
    for name, count in sorted(counts.items()):
        print(f"{count:9,} {name}")
    for name, (before, after) in memory.items():
        print(f"{name}: {before:.1f} MiB, then {after:.1f}")
    assert all(after - before < MAX_GROWTH_MIB for before, after in memory.values()), "memory grew"
    print("no stream was wrong or lost, and no page leaked")


if __name__ == "__main__":
    main()
