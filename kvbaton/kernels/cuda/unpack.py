"""Turns 4-bit weights, as `kernels/packing.py` lays them out, into 16 bits.

To read weights at the memory's rate, an H200 may spend about three instructions on each. This takes two,
since the assembly works on both halves of a register at once. Triton follows the reshapes back from the
matrix instruction, and has each thread load what it will need.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvbaton.kernels import packing
from kvbaton.kernels.cuda import pdl
from kvbaton.kernels.interface import Packed
from kvbaton.kernels.shapes import PACKED_BLOCK

STRIP, BLOCK = tl.constexpr(packing.STRIP), tl.constexpr(PACKED_BLOCK)
MXFP4_GAIN = tl.constexpr(2.0**packing.MXFP4_SHRINK)
WIDEN_STRIPS, WIDEN_K = tl.constexpr(2), tl.constexpr(256)


def _twice(number: float, dtype: torch.dtype) -> str:
    """As a register that holds it in both halves."""
    return hex((int(torch.tensor(number, dtype=dtype).view(torch.int16)) & 0xFFFF) * 0x10001)


def _int4_assembly(dtype: torch.dtype, has_offsets: bool) -> tl.constexpr:
    """$0 to $3 are the weights, $4 the codes, $5 the scales and $6 the offsets. Before Hopper, bfloat16 has
    no instruction but the multiply-add."""
    base, fma = packing.INT4_BASES[dtype], "fma.rn.bf16x2" if dtype == torch.bfloat16 else "fma.rn.f16x2"
    lines = [
        ".reg .b32 w, scale, codes, offset, one, zero",
        "mov.b32 codes, $4",
        "mov.b32 scale, $5",
        f"mov.b32 offset, {'$6' if has_offsets else _twice(-base - 8, dtype)}",
        f"mov.b32 one, {_twice(1, dtype)}",
        f"mov.b32 zero, {_twice(-0.0, dtype)}",
    ]
    for j in range(4):
        lines += [
            f"shr.u32 w, codes, {4 * j}",
            f"lop3.b32 w, w, 0x000f000f, {_twice(base, dtype)}, 0xea",  # a & b | c
            f"{fma} w, w, one, offset",
            f"{fma} ${j}, w, scale, zero",
        ]
    return tl.constexpr(f"{{{';'.join(lines)};}}")


INT4_BF16, INT4_F16 = _int4_assembly(torch.bfloat16, False), _int4_assembly(torch.float16, False)
OFFSET_BF16, OFFSET_F16 = _int4_assembly(torch.bfloat16, True), _int4_assembly(torch.float16, True)
FOUR_BF16, FOUR_F16 = tl.constexpr((tl.bfloat16,) * 4), tl.constexpr((tl.float16,) * 4)
MXFP4 = tl.constexpr("""{
    .reg .b32 a, b, c, d, w, scale, zero;
    mov.b32 scale, $5;
    mov.b32 zero, 0x80008000;
    and.b32 a, $4, 0x81c081c0;
    shl.b32 b, $4, 3;
    and.b32 b, b, 0x81c081c0;
    shl.b32 c, $4, 6;
    and.b32 c, c, 0x81c081c0;
    shl.b32 d, $4, 1;
    and.b32 d, d, 0x80008000;
    shr.u32 w, $4, 3;
    lop3.b32 d, w, 0x01800180, d, 0xea;
    shr.u32 w, $4, 7;
    lop3.b32 d, w, 0x00400040, d, 0xea;
    fma.rn.bf16x2 $0, a, scale, zero;
    fma.rn.bf16x2 $1, b, scale, zero;
    fma.rn.bf16x2 $2, c, scale, zero;
    fma.rn.bf16x2 $3, d, scale, zero;
}""")


@triton.jit
def _load(
    table: tl.tensor,
    strip: tl.tensor,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    COUNT: tl.constexpr,
    FITS: tl.constexpr,
) -> tl.tensor:
    """From a table with WIDTH entries for each strip. Beyond those it gives zeros."""
    at = first + tl.arange(0, COUNT)[None, :]
    own = table + strip[:, None] * WIDTH + at
    return tl.load(own) if FITS else tl.load(own, at < WIDTH, 0)


@triton.jit
def _halves(words: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)


@triton.jit
def unpack(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    strip: tl.tensor,
    start: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    DTYPE: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[output, input] of some strips. The tensors are those of `operands`, and a GROUP of zero is MXFP4,
    whose weights come out too small by MXFP4_GAIN. The caller goes on to the next multiple of STEP."""
    FITS: tl.constexpr = K % STEP == 0
    STRIPS: tl.constexpr = strip.shape[0]
    SPAN: tl.constexpr = GROUP if GROUP else BLOCK  # The inputs that have one word of scales.
    SPANS: tl.constexpr = triton.cdiv(BLOCK_K, SPAN)
    WIDTH: tl.constexpr = triton.cdiv(K, SPAN) * 8
    codes = _load(values, strip, 4 * start, 4 * K, 4 * BLOCK_K, FITS)
    words = _load(scales, strip, start // SPAN * 8, WIDTH, 8 * SPANS, FITS)
    if GROUP:
        scale = _spread(_halves(words, DTYPE), BLOCK_K)
    else:
        first, second = tl.join(words << 7, words >> 9), tl.join(words >> 1, words >> 17)
        scale = (tl.join(first, second) & 0x7F80).to(tl.int16).to(DTYPE, bitcast=True)
        scale = scale.reshape(STRIPS, SPANS, 8, 1, 2, 2, 1).broadcast_to(STRIPS, SPANS, 8, 4, 2, 2, 2)
    codes = codes.reshape(scale.shape)
    IS_BF16: tl.constexpr = scale.dtype == tl.bfloat16
    if offsets is None:
        PLAIN: tl.constexpr = (INT4_BF16 if IS_BF16 else INT4_F16) if GROUP else MXFP4
        a, b, c, d = tl.inline_asm_elementwise(
            PLAIN, "=r,=r,=r,=r,r,r", [codes, scale], FOUR_BF16 if IS_BF16 else FOUR_F16, True, 2
        )
    else:
        words = _load(offsets, strip, start // SPAN * 8, WIDTH, 8 * SPANS, FITS)
        offset = _spread(_halves(words, DTYPE), BLOCK_K)
        SHIFTED: tl.constexpr = OFFSET_BF16 if IS_BF16 else OFFSET_F16
        a, b, c, d = tl.inline_asm_elementwise(
            SHIFTED, "=r,=r,=r,=r,r,r,r", [codes, scale, offset], FOUR_BF16 if IS_BF16 else FOUR_F16, True, 2
        )
    weights = tl.join(tl.join(a, c), tl.join(b, d))  # [strip, block, g, t, c, r, h, j in two bits]
    return weights.permute(0, 5, 2, 1, 4, 7, 8, 3, 6).reshape(STRIPS * STRIP, BLOCK_K)


@triton.jit
def _spread(table: tl.tensor, BLOCK_K: tl.constexpr) -> tl.tensor:
    """From [strip, group and g, r] to the shape of the codes."""
    STRIPS: tl.constexpr = table.shape[0]
    GROUPS: tl.constexpr = table.shape[1] // 8
    BLOCKS: tl.constexpr = BLOCK_K // BLOCK
    by_c = table.reshape(STRIPS, GROUPS, 1, 8, 2).broadcast_to(STRIPS, GROUPS, 2 * BLOCKS // GROUPS, 8, 2)
    by_c = by_c.reshape(STRIPS, BLOCKS, 2, 8, 1, 2, 1).permute(0, 1, 3, 4, 2, 5, 6)
    return by_c.broadcast_to(STRIPS, BLOCKS, 8, 4, 2, 2, 2)


def operands(weight: Packed) -> tuple[Tensor | None, ...]:
    """Scales are read as words, since Triton fetches nothing narrower ahead."""
    tables = (None if each is None else each.view(torch.int32) for each in (weight.scales, weight.offsets))
    return weight.values, *tables


def group_constant(weight: Packed) -> int:
    return 0 if weight.is_mxfp4 else weight.group


@triton.jit
def _widen(
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    start, first = tl.program_id(0) * WIDEN_K, tl.program_id(1).to(tl.int64) * WIDEN_STRIPS
    strip = tl.minimum(first + tl.arange(0, WIDEN_STRIPS), N // STRIP - 1)
    weights = unpack(values, scales, offsets, strip, start, K, WIDEN_K, GROUP, out.dtype.element_ty, WIDEN_K)
    if GROUP == 0:
        weights = weights.to(tl.float32) * MXFP4_GAIN
    row = first * STRIP + tl.arange(0, WIDEN_STRIPS * STRIP)[:, None]
    column = start + tl.arange(0, WIDEN_K)[None, :]
    pdl.wait_for_inputs()
    tl.store(out + row * K + column, weights, (row < N) & (column < K))


def widen(weight: Packed, dtype: torch.dtype) -> Tensor:
    n, k = weight.shape
    out = weight.values.new_empty(n, k, dtype=dtype)
    grid = (triton.cdiv(k, WIDEN_K.value), triton.cdiv(n, WIDEN_STRIPS.value * packing.STRIP))
    _widen[grid](*operands(weight), out, n, k, group_constant(weight), launch_pdl=pdl.supported())
    return out
