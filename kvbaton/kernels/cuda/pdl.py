"""Programmatic dependent launch: from Hopper on, a kernel starts up while the one before it still runs."""

import functools

import torch
import triton
import triton.language as tl


@functools.cache
def supported() -> bool:
    """The `launch_pdl` of a kernel that calls `wait_for_inputs`."""
    return torch.cuda.get_device_capability()[0] >= 9


@triton.jit
def wait_for_inputs() -> None:
    """Call before touching anything that another kernel of the forward pass writes, or writing anything.

    The next kernel may start first, and so may the one after it, as far as the GPU has room. What they do
    before their own wait is read weights, and the step's tables: those are complete, because the embedding
    lookup that follows them is an ordinary launch.
    """
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def wait_before_next() -> None:
    """The same, but the next kernel starts only after this wait. If both need the same inputs and nothing of
    each other, that one can run beside this. It reads those inputs past the L1 cache, and calls
    `wait_for_inputs` at its end, so that the kernel after both waits for both. A kernel that calls
    `wait_for_inputs` at its start, such as a merge of splits, may come between the two."""
    if tl.target_info.cuda_capability_geq(9):
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
