"""A rank's two lanes. They share its weights, pool and rows. Each has its own kernels, buffers and graphs.

The decode lane takes the place of the whole device for some of the node's steps, on the node's thread. The
prefill lane has a thread of its own, since launching a long step would hold up the streams.
"""

import math
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from kvbaton.core.sizes import Sizes
from kvbaton.engine.chunk_graphs import ChunkGraphs, graph_lengths
from kvbaton.engine.runner import ModelRunner
from kvbaton.engine.step import Step
from kvbaton.kernels.choice import split_device
from kvbaton.kernels.stream import Stream
from kvbaton.models.loaded import LoadedModel

LANE_TOKENS = 2048
"""The most in a step of the prefill lane. A new prompt can overtake others only between steps."""


class DeviceLanes:
    def __init__(self, whole: ModelRunner, decode_sms: int) -> None:
        self._whole = whole
        self._thread = ThreadPoolExecutor(1, "prefill-lane")
        self.busy_since = math.inf
        self.max_tokens = min(LANE_TOKENS, whole.sizes.max_num_batched_tokens)
        target = whole.stages.target
        decode_stream, prefill_stream, self.decode_share = split_device(
            target.device, bool(target.model.config.mla), decode_sms
        )
        decode_stream.enter(after=whole.stream)
        self._decode = self._current = self._make_runner(decode_stream, whole.sizes)
        self._decode.warm_up(chunks=False)
        self.enter(on_decode_lane=False)
        self._prefill = self._thread.submit(self._start_prefill_lane, prefill_stream).result()

    @property
    def num_graph_steps(self) -> int:
        return self._decode.num_graph_steps + self._prefill.num_graph_steps

    def enter(self, *, on_decode_lane: bool) -> ModelRunner:
        """The runner of the node's next step. That step comes after the last, wherever it ran."""
        runner = self._decode if on_decode_lane else self._whole
        if runner is not self._current:
            runner.stream.enter(after=self._current.stream)
            self._current = runner
        return runner

    def prefill(self, step: Step) -> Future[float]:
        """Queues a step of chunks alone. Its result is the time that it took."""
        return self._thread.submit(self._run, step)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _start_prefill_lane(self, stream: Stream) -> ModelRunner:
        stream.enter(after=self._whole.stream)
        sizes = replace(
            self._whole.sizes, max_num_batched_tokens=self.max_tokens, max_decode_tokens=1, batch_sizes=[0]
        )
        runner = self._make_runner(stream, sizes)
        runner.warm_up()
        stages = runner.stages
        if sizes.use_graphs and (lengths := graph_lengths(stages.target, sizes, dp=1)):
            stages.chunk_graphs = ChunkGraphs(
                model=stages.target,
                rows=stages.rows,
                sizes=sizes,
                lengths=lengths,
                counter=None,
                drafter=None,
                has_dp=False,
            )
            stages.chunk_graphs.capture(has_decodes=False)
        return runner

    def _make_runner(self, stream: Stream, sizes: Sizes) -> ModelRunner:
        """On that stream, since kernels size their grids and workspaces by its SMs."""
        stages = self._whole.stages
        target = LoadedModel(
            stages.target.model, stages.target.pools, sizes, stages.dtype, layer_done=lambda: None
        )
        own = replace(stages, target=target, sizes=sizes, chunk_graphs=None, idle_clock=None)
        return ModelRunner(own, stream, sizes, self._whole.loras, encoder_cache=None)

    def _run(self, step: Step) -> float:
        if graphs := self._prefill.stages.chunk_graphs:
            graphs.assign([step])
        self.busy_since = began_at = time.monotonic()
        self._prefill.launch(0, step)
        self._prefill.finalize(0, None)
        self._prefill.read(0)
        self.busy_since = math.inf
        return time.monotonic() - began_at
