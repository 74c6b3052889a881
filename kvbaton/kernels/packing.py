"""How a GPU holds weights of four bits: in the order in which its matrix instructions take them.

The left operand of such an instruction is a strip of 16 rows, spread over a warp. Thread 4 g + t holds rows g
and g + 8, and of every eight columns the pair from 2 t on, as the two halves of a register. So a block of a
strip is stored thread by thread, and the four codes in each 16 bits belong to the same half of four
registers. A thread then reads its part of the block with one load, and unpacks it without any shuffle:

    values[strip][block][g][t][c][r][h], code j    is row 8 r + g, column 32 c + 8 j + 2 t + h
"""

import torch
from torch import Tensor

from kvbaton.kernels.interface import Packed
from kvbaton.kernels.shapes import MXFP4_GROUP, PACKED_BLOCK

STRIP = 16
GROUPS = (128, 64, 32)
"""How many inputs may share a scale."""
INT4_BASES = {torch.bfloat16: 128, torch.float16: 1024}
"""The number whose last bit counts one. With a code put into its last four bits, it is their sum."""
MXFP4_SHRINK = 32
"""The kernels' weights are 2 to this power too small. A code whose bits are moved into a bfloat16 is 2**126
too small, and a scale that made up for all of that could overflow."""
MXFP4_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))
"""Where each code's mantissa, exponent and sign lie. The first is in place for a bfloat16, and the next two
are one shift away."""
INT4_BITS = tuple(tuple(range(first, first + 4)) for first in range(0, 16, 4))


def pack_int4(codes: Tensor, scales: Tensor, zeros: Tensor | None, group: int) -> Packed:
    """A weight is (code - zero) x scale. Without `zeros` they are 8. Codes are [output, input] in uint8, and
    the others [output, group], with the scales in the model's dtype."""

    def by_thread(table: Tensor) -> Tensor:
        return table.unflatten(0, (-1, 2, 8)).permute(0, 3, 2, 1).flatten(1).contiguous()

    offsets = None if zeros is None else by_thread(-INT4_BASES[scales.dtype] - zeros.to(scales.dtype))
    return Packed(_pack(codes, INT4_BITS), by_thread(scales), offsets=offsets, group=group)


def pack_mxfp4(codes: Tensor, exponents: Tensor) -> Packed:
    """A weight is its code as an E2M1 number, times 2 to the power of its group's exponent less 127."""
    raised = exponents.clamp(max=128 + MXFP4_SHRINK) + (126 - MXFP4_SHRINK)
    by_thread = raised.view(len(codes) // STRIP, 2, 8, -1, 2).permute(0, 3, 2, 4, 1).flatten(1).contiguous()
    return Packed(_pack(codes, MXFP4_BITS), by_thread, group=MXFP4_GROUP)


def _pack(codes: Tensor, places: tuple[tuple[int, ...], ...]) -> Tensor:
    n, k = codes.shape
    by_code = codes.view(n // STRIP, 2, 8, k // PACKED_BLOCK, 2, 4, 4, 2).permute(5, 0, 3, 2, 6, 4, 1, 7)
    words = codes.new_zeros(n // STRIP, 4 * k, dtype=torch.int16)
    for own, bits in zip(by_code, places, strict=True):
        own = own.reshape(words.shape).to(torch.int16)
        for bit, place in enumerate(bits):
            words |= (own >> bit & 1) << place
    return words
