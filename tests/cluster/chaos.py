"""Kills, freezes, cuts off, drains and upgrades nodes at random while clients stream and cancel.

    python -m tests.cluster.chaos SECONDS [--fabric tcp [--partitions]] [--seed N]

Two prefillers and two decoders serve a tiny random model that drafts for itself, and one decoder is always
left. Prompts share prefixes, in pools so small that pages go to the host and streams run short.
In the first half, rollouts go back and forth between two sets of weights. Every
stream must equal an undisturbed run on the weights that it names, which is itself checked against
transformers. In the second half one node of each role is never restarted, so that its memory, like the
router's, has time to show a leak.
"""

import argparse
import contextlib
import json
import math
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from pathlib import Path

import grpc
import psutil

from kvbaton.client import RequestError
from tests.cluster.fragile import KINDS, Answer, fragile_cluster
from tests.cluster.network import PRIVATE, switched_hosts
from tests.support.checkpoints import random_prompt, save_tiny
from tests.support.cluster import wait_until
from tests.support.oracle import Oracle

CLIENTS = 8
CANCELLED_SHARE = 0.25
SALTED_SHARE = 0.3
"""These find nothing cached, so that whole transfers go on."""
LONGEST_FREEZE = 8.0
"""Long enough to be taken for dead, some of the time."""
ROLLOUT_SECONDS = 30
MAX_GROWTH_MIB = 32


class Chaos:
    def __init__(self, cluster, models, seed, router_host=None):
        """The cluster serves the first of the two `models`. With `router_host`, each node has a host too."""
        self.counts = Counter()
        self._cluster, self._models, self._seed, self._router_host = cluster, models, seed, router_host
        self._wanted_model = models[0]
        self._mixed_until = 0.0
        """When the decoders last had different weights."""
        self._references, self._unchecked = {}, []
        self._over, self._spare = threading.Event(), threading.Event()
        rng, stem = random.Random(seed), random_prompt(150, seed)
        self._requests = [
            (
                stem[: rng.randint(0, 150)] + random_prompt(rng.randint(1, 150), seed),
                {"seed": index, "max_tokens": 90, "logprobs": 0} | kind,
            )
            for index, kind in enumerate(KINDS * 3)
        ]
        self._record_references(models[0])
        self.counts["drafts accepted before any harm"] = int(
            cluster.metric("decoder", "spec_decode_num_accepted_tokens_total")
        )

    def check_one_way_loss(self):
        """From every prefiller to every decoder. It is shown, costs no request a wait, and heals."""
        cluster = self._cluster

        def transfers():
            before = [cluster.metric("decoder", name) for name in names]
            for index in range(4):
                self._check(index, salt=str(time.monotonic()))
            return [cluster.metric("decoder", name) - old for name, old in zip(names, before, strict=True)]

        names = ("kv_wait_seconds_count", "kv_transfer_failures_total")
        with contextlib.ExitStack() as stack:
            for prefiller in cluster.prefillers:
                for decoder in cluster.decoders:
                    stack.enter_context(prefiller.host.losing_packets_to(decoder.host))
            wait_until(lambda: transfers() and cluster.metric("router", "kv_broken_paths") == 4, seconds=60)
            for node in cluster.nodes("decoder"):
                assert set(node["broken_paths"]) == {each.address for each in cluster.prefillers}
            assert transfers() == [0, 0]
        wait_until(lambda: not cluster.metric("router", "kv_broken_paths"), seconds=60)
        assert transfers() == [3, 0]  # One of the four wants prompt logprobs, and so never travels.
        self.counts["one-way losses shown and healed"] += 1

    def run(self, seconds):
        """Returns the MiB that each survivor had after 60% of the time, and at the end."""
        cluster = self._cluster
        with ThreadPoolExecutor(CLIENTS + 2) as pool:
            tasks = [pool.submit(self._use, random.Random(f"{self._seed} {i}")) for i in range(CLIENTS)]
            tasks += [pool.submit(self._harm, nodes) for nodes in (cluster.prefillers, cluster.decoders)]
            try:
                num_rollouts = (
                    int(0.5 * seconds / ROLLOUT_SECONDS) // 2 * 2 + 1
                )  # The last brings the second.
                for rollout in range(1, num_rollouts + 1):
                    self._roll_out(self._models[rollout % 2], tasks, 0.5 * seconds / num_rollouts)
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
        self._record_references(self._models[1])
        for index, answer in self._unchecked:
            self._compare(index, answer)
        self.counts["prompts resumed"] = int(cluster.metric("router", "request_resume_total"))
        self.counts["those that moved with their KV"] = int(cluster.metric("router", "request_move_total"))
        for what, name in (("peers", "kv_pulled_tokens"), ("host memory", "prefix_cache_host_hits")):
            self.counts[f"tokens that the last nodes took from {what}"] = int(
                cluster.metric(None, f"{name}_total")
            )
        return {
            name: (size, after[name, pid]) for (name, pid), size in before.items() if (name, pid) in after
        }

    def _record_references(self, model):
        with ThreadPoolExecutor(CLIENTS) as pool:
            answers = list(pool.map(lambda request: Answer().read(self._ask(*request)), self._requests))
        [weights] = {answer.weights for answer in answers}
        assert weights not in self._references, "two sets of weights have one identity"
        oracle = Oracle(model)
        self._references[weights] = [
            answer.check(oracle, *request) for answer, request in zip(answers, self._requests, strict=True)
        ]

    def _roll_out(self, model, tasks, seconds):
        """The threads that harm nodes do it. This waits for them, and for at least that long."""
        cluster, deadline = self._cluster, time.monotonic() + seconds
        self._mixed_until, self._wanted_model = math.inf, model
        while any(node.model != model for node in cluster.prefillers + cluster.decoders):
            for failed in wait(tasks, 0.1, FIRST_EXCEPTION).done:
                failed.result()
        self._mixed_until = time.monotonic()
        self.counts["rollouts"] += 1
        wait(tasks, max(0, deadline - time.monotonic()), FIRST_EXCEPTION)

    def _ask(self, prompt, options, timeout=120):
        return self._cluster.grpc.generate(prompt, timeout=timeout, **options)

    def _use(self, rng):
        while not self._over.is_set():
            index = rng.randrange(len(self._requests))
            if rng.random() < CANCELLED_SHARE:
                self._leave(index, after=rng.choice([0.01, 0.05, 0.3]) * (0.1 + rng.random()))
                continue
            began_at = time.monotonic()
            try:
                self._check(index, salt=str(rng.random()) if rng.random() < SALTED_SHARE else "")
            except RequestError as error:
                assert "with the weights that began the answer" in str(error) and began_at < self._mixed_until
                self.counts["streams that failed clearly, because their weights were gone"] += 1

    def _check(self, index, salt):
        prompt, options = self._requests[index]
        answer = Answer().read(self._ask(prompt, options | {"cache_salt": salt}))
        if answer.weights in self._references:
            self._compare(index, answer)
        else:  # There is no undisturbed run on the second weights until the end.
            self._unchecked.append((index, answer))

    def _compare(self, index, answer):
        answer.check_equals(self._references[answer.weights][index])
        self.counts.update({"streams equal to the reference": 1, "their tokens": answer.usage[1]})
        self.counts["their prompt tokens from a cache"] += answer.cached_tokens
        self.counts["those on the second weights"] += list(self._references).index(answer.weights)

    def _leave(self, index, after):
        """A deadline cancels at any stage."""
        try:
            Answer().read(self._ask(*self._requests[index], timeout=after))
        except RequestError as error:
            assert error.code == grpc.StatusCode.DEADLINE_EXCEEDED, error
            self.counts["streams cancelled"] += 1

    def _harm(self, nodes):
        rng = random.Random(f"{self._seed} {nodes[0].role}")
        endings = ["killed", "killed", "drained"]
        pauses = ["frozen", "cut off", "cut off"] if self._router_host else ["frozen", "frozen"]
        while not self._over.wait(rng.uniform(0.2, 2)):
            model = self._wanted_model
            outdated = [node for node in nodes if node.model != model]
            node = rng.choice(outdated or nodes)
            if outdated and rng.random() < 0.7:
                harm = rng.choice(endings)
            else:
                harm = rng.choice(pauses if node is nodes[0] and self._spare.is_set() else pauses + endings)
            if harm == "cut off":
                with self._partition(node, rng):
                    self._over.wait(rng.uniform(0.1, LONGEST_FREEZE))
            elif harm == "frozen":
                node.signal(signal.SIGSTOP)
                self._over.wait(rng.uniform(0.1, LONGEST_FREEZE))
                node.signal(signal.SIGCONT)
            else:
                if harm == "drained":
                    node.signal(signal.SIGTERM)
                    assert node.life.process.wait(60) == 0
                node.kill()
                node.model = model
                node.start()
            self.counts[f"{node.role}s {harm}"] += 1
            self._wait_until_back(node)

    def _partition(self, node, rng):
        """From some of the hosts that it talks to, in one direction or in both."""
        cluster, stack = self._cluster, contextlib.ExitStack()
        others = [self._router_host]
        if node.role == "prefiller":  # Only one thread may cut any one pair.
            others += [each.host for each in cluster.decoders]
        for other in rng.sample(others, rng.randint(1, len(others))):
            for source, target in rng.sample([(node.host, other), (other, node.host)], rng.randint(1, 2)):
                stack.enter_context(source.losing_packets_to(target))
        return stack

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


def run_chaos(models, seconds, fabric, seed, partitions):
    drafts = json.dumps({"method": "draft_model", "model": str(models[0]), "num_speculative_tokens": 2})
    flags = ("--fabric", fabric, "--max-num-seqs", 16, "--speculative-config", drafts)
    flags += ("--num-blocks", 128, "--kv-offloading-size", 0.01)
    settings = {
        "prefillers": 2,
        "decoders": 2,
        "step_seconds": 0.003,
        "router_flags": ("--resume-timeout", 3),
    }
    with contextlib.ExitStack() as stack:
        router_host, *hosts = stack.enter_context(switched_hosts(4)) if partitions else [None]
        cluster = stack.enter_context(fragile_cluster(models[0], *flags, hosts=hosts, **settings))
        chaos = Chaos(cluster, models, seed, router_host)
        if partitions:
            chaos.check_one_way_loss()
        return chaos.counts, chaos.run(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seconds", type=float)
    parser.add_argument("--fabric", default="local")
    parser.add_argument("--partitions", action="store_true", help="needs iproute2 and network namespaces")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    if arguments.partitions and arguments.fabric != "tcp":
        parser.error("--partitions needs --fabric tcp")
    if arguments.partitions and not os.environ.get("CHAOS_HAS_NETWORK"):
        os.execvpe(PRIVATE[0], [*PRIVATE, *sys.orig_argv], os.environ | {"CHAOS_HAS_NETWORK": "1"})
    with tempfile.TemporaryDirectory() as folder:
        models = [save_tiny(Path(folder, str(seed)), "qwen3", seed) for seed in range(2)]
        counts, memory = run_chaos(
            models, arguments.seconds, arguments.fabric, arguments.seed, arguments.partitions
        )
    for name, count in sorted(counts.items()):
        print(f"{count:9,} {name}")
    for name, (before, after) in memory.items():
        print(f"{name}: {before:.1f} MiB, then {after:.1f}")
    assert all(after - before < MAX_GROWTH_MIB for before, after in memory.values()), "memory grew"
    print("no stream was wrong, mixed or lost, and no page leaked")


if __name__ == "__main__":
    main()
