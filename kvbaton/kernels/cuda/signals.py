"""One-thread kernels by which the GPU tells the host something, with no sync. Graphs can capture them."""

import torch
import triton
import triton.language as tl


@triton.jit(do_not_specialize=["address"])
def _bump(address: tl.int64, wanted: tl.tensor) -> None:
    if wanted is None or tl.load(wanted) != 0:
        tl.atomic_add(address.to(tl.pointer_type(tl.int64)), 1, sem="release", scope="sys")


def bump(address: int, wanted: torch.Tensor | None = None) -> None:
    """Adds one to an int64 in pinned host memory. Whoever sees it also sees all earlier work."""
    _bump[(1,)](address, wanted, num_warps=1)


@triton.jit
def _stamp(clock: tl.tensor, report: tl.tensor, RESUMES: tl.constexpr) -> None:
    now = tl.extra.cuda.globaltimer()
    if RESUMES:
        paused = tl.load(clock)
        idle = tl.load(clock + 1) + tl.where(paused > 0, now - paused, 0)
        tl.store(clock + 1, idle)
        tl.store(report, idle)
    else:
        tl.store(clock, now)


class IdleClock:
    """Adds up, by the GPU's own clock, the time from each `pause` to the next `resume` on a stream."""

    def __init__(self, device: torch.device) -> None:
        self._clock = torch.zeros(2, dtype=torch.int64, device=device)
        self._report = torch.zeros(1, dtype=torch.int64, pin_memory=True)

    def resume(self) -> None:
        _stamp[(1,)](self._clock, self._report, True, num_warps=1)

    def pause(self) -> None:
        _stamp[(1,)](self._clock, self._report, False, num_warps=1)

    def seconds(self) -> float:
        return int(self._report) / 1e9
