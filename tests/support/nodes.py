"""Real decoders and prefillers in the test's process, ticked by the test, with their free pages poisoned."""

import itertools
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from unittest import mock

import torch
from prometheus_client import CollectorRegistry

import fabric_lib
from decoder.request import Connection, Prefetched, Request, RequestFailure, TokenOutput
from fabric_lib import Written, open_fabric
from kvbaton.core.config import NodeConfig
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.daemon.runtime import NodeRuntime
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.wire.v1.generation_pb2 import Sampling


class GatedFabric:
    """Passes everything on, but can hold writes back or cut the link at the Nth."""

    def __init__(self, fabric):
        self._fabric = fabric
        self._held = []
        self._numbers = {}
        self.writes = 0
        self.hold_from = None
        self.fail_at = None

    def __getattr__(self, name):
        return getattr(self._fabric, name)

    def write_pages(self, *arguments):
        self.writes += 1
        self._held.append((self.writes, arguments))
        self._let_go()
        return self.writes

    def poll(self, timeout):
        self._let_go()
        events = self._fabric.poll(timeout)
        return [
            Written(e.link, self._numbers[e.link, e.write]) if isinstance(e, Written) else e for e in events
        ]

    def release(self):
        self.hold_from = None
        self.wake()

    def _let_go(self):
        while self._held and (self.hold_from is None or self._held[0][0] < self.hold_from):
            number, (link, *rest) = self._held.pop(0)
            if number == self.fail_at:
                self._fabric.fence(link, "a write failed")
            self._numbers[link, self._fabric.write_pages(link, *rest)] = number


@dataclass
class Reply:
    request: Request
    samples: dict = field(default_factory=lambda: defaultdict(list))
    error: Exception | None = None
    is_whole: bool | None = None
    """The answer to a prefetch."""

    @property
    def done(self):
        finished = sum(bool(tokens and tokens[-1].finish_reason) for tokens in self.samples.values())
        return bool(self.error) or self.request.cancelled or finished == self.request.sampling.n

    def tokens(self, sample=0):
        return [token.token_id for token in self.samples[sample]]

    def logprobs(self, sample=0):
        return [token.logprobs.logprob for token in self.samples[sample]]

    def check(self, oracle, **options):
        assert self.error is None
        for sample in range(self.request.sampling.n):
            oracle.check(self.request.prompt, self.tokens(sample), self.logprobs(sample), **options)


class Nodes:
    """A decoder, and a prefiller unless `prefiller` is None. That dict overrides the shared settings."""

    def __init__(self, model, prefiller=(), poison=True, **settings):
        defaults = {
            "model": str(model),
            "device": "cpu",
            "num_blocks": 256,
            "max_num_seqs": 32,
            "min_remote_prefill": 0,
        }
        settings = defaults | settings
        self._registries = {}
        self._poison = poison
        self._connection = Connection(self._receive)
        self._replies = {}
        self._numbers = itertools.count()
        self.prefiller = None
        if prefiller is not None:
            started = threading.Event()
            arguments = (NodeConfig(**settings | dict(prefiller)), started)
            self._thread = threading.Thread(target=self._run_prefiller, args=arguments, daemon=True)
            self._thread.start()
            started.wait()
            assert self.prefiller
        self.decoder = self._start("decoder", NodeConfig(**settings))

    def __enter__(self):
        return self

    def __exit__(self, failed, *_):
        try:
            if not failed:
                self.wait_until_clean()
        finally:
            self.decoder.close()
            if self.prefiller:
                self.prefiller.stop()
                self._thread.join(10)

    def submit(
        self,
        prompt,
        remote=True,
        first_sample=0,
        output=(),
        adapter=(),
        images=(),
        to=None,
        head=0,
        holder=None,
        prefetches=False,
        cache_scope=None,
        **sampling,
    ):
        """`to` is the node that decodes it, by default the decoder. The other one prefills, if `remote`."""
        node = to or self.decoder
        other = self.prefiller if node is self.decoder else self.decoder
        wire = Sampling(**{"max_tokens": 8, "temperature": 0, "logprobs": 0, "ignore_eos": True} | sampling)
        address = other.engine.port.fabric.address if remote and other else ""
        checked = self.decoder.admission.check(prompt, wire)
        lora_path, lora_digest = adapter or ("", "")
        request = Request(
            connection=self._connection,
            number=next(self._numbers),
            prompt=prompt,
            sampling=checked,
            arrived_at=time.monotonic(),
            prefiller=address,
            head=head,
            extras=PromptExtras(
                cache_salt=checked.cache_salt,
                lora_path=lora_path,
                lora_digest=lora_digest,
                images=tuple(images),
                priority=wire.priority,
                holder=holder,
                cache_scope=cache_scope,
            ),
            first_sample=first_sample,
            output=list(output),
            prefetches=prefetches,
        )
        reply = self._replies[request.number] = Reply(request)
        node.submit(request)
        return reply

    def cancel(self, reply):
        self.decoder.decoder.cancel(reply.request)

    def generate(self, prompt, **options):
        return self.finish(self.submit(prompt, **options))[0]

    def finish(self, *replies):
        self.run_until(lambda: all(reply.done for reply in replies))
        return replies

    def update(self, path):
        """Stages and swaps in the checkpoint at `path`, on both nodes."""

        def update(node):
            node.updater.stage(str(path))
            node.updater.swap(node.updater.staged.identity, is_wanted=lambda: True)

        with ThreadPoolExecutor(2) as pool:
            updates = [pool.submit(update, node) for node in (self.decoder, self.prefiller) if node]
            self.run_until(lambda: all(each.done() for each in updates))
        for each in updates:
            each.result()

    def tick(self):
        return self.decoder.tick()

    def run_until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            if not self.tick():
                time.sleep(0.001)

    def wait_until_clean(self):
        nodes = [node for node in (self.decoder, self.prefiller) if node]
        self.run_until(lambda: not any(each.node.pages_in_use for each in nodes), seconds=5)
        assert not self._connection.requests

    def metric(self, node, name):
        return self._registries[node].get_sample_value(f"kvbaton_{name}")

    def _receive(self, outputs):
        for output in outputs:
            reply = self._replies[output.request]
            if isinstance(output, RequestFailure):
                reply.error = output.error
            elif isinstance(output, Prefetched):
                reply.is_whole = output.is_whole
            elif isinstance(output, TokenOutput):
                reply.samples[output.sample].append(output)

    def _run_prefiller(self, config, started):
        try:
            self.prefiller = self._start("prefiller", config)
        finally:
            started.set()
        self.prefiller.run()

    def _start(self, role, config):
        checkpoint = Checkpoint(config.model, weights=True)
        registry = CollectorRegistry()
        with mock.patch.object(fabric_lib, "open_fabric", lambda *a, **k: GatedFabric(open_fabric(*a, **k))):
            node = NodeRuntime(config, checkpoint, registry, role)
        self._registries[node] = registry
        if self._poison:
            for kind, pool in node.node.schedulers[0].pools.items():
                poison_free_pages(
                    pool, [kv for layout, kv in node.engine.stages.pools if layout.kind is kind]
                )
        return node


def poison_free_pages(pool, parts):
    """At once, and ahead of any step in flight: a page that is read after its release gives NaN."""
    release, evict, clear_cache = pool.release, pool._evict, pool.clear_cache

    def poison(pages):
        for page in pages:
            for part in parts:
                part[:, page] = torch.nan
        if pages and parts[0].is_cuda:
            torch.cuda.current_stream().synchronize()

    def release_and_poison(pages):
        poison([page for page in pages if not pool.is_shared(page) and page not in pool._hashes])
        release(pages)

    def evict_and_poison():
        poison([page := evict()])
        return page

    def clear_and_poison():
        poison(list(pool._idle))
        clear_cache()

    poison(range(pool.total))
    pool.release, pool._evict, pool.clear_cache = release_and_poison, evict_and_poison, clear_and_poison
