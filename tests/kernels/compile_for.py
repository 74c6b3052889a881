"""Compiles the Triton kernels for a GPU that need not be there, and checks that they fit its shared memory
and have no race with their matrix instructions.

    python -m tests.kernels.compile_for 80 89 90 100

The kernels are launched as in a node, on the CPU's tensors, but the launch stops after the compiler.
"""

import argparse
import importlib
import pkgutil
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction

from kvbaton.kernels import columns, cuda, packing
from kvbaton.kernels.interface import Experts, LoraB, Matrix
from kvbaton.kernels.kv_interface import Rows
from kvbaton.kernels.shapes import SILU, Activation
from kvbaton.models.config import ModelConfig
from tests.kernels.launch_kv import empty, integers, launch_attention
from tests.kernels.wgmma_races import disassemble, find_races
from tests.support.big_models import DEEPSEEK_R1

GPUS = {80: (108, 163), 89: (142, 99), 90: (132, 227), 100: (148, 227)}
"""By compute capability: the SMs of an A100, L40S, H100 and B200, and a block's KiB of shared memory."""
HOPPER_ONLY = {"_skinny_gemm", "_gated", "_fp8_tiles", "_fp8_narrow", "_fp8_experts"}
FP8_ONLY = {"_fp8_gemm", "_quantize"}
R1 = ModelConfig.parse(DEEPSEEK_R1)
FP8 = torch.float8_e4m3fn


def matrix(*shape, fp8):
    scales = empty(*shape[:-2], shape[-2] // 128, shape[-1] // 128, dtype=torch.float32)
    return Matrix(empty(*shape, dtype=FP8), scales) if fp8 else Matrix(empty(*shape))


def launch_experts(fp8, lengths=(1, 8, 100, 300, 600, 2000, 8192)):
    """The lengths reach every tile."""
    weights = (matrix(4, 2048, 2048, fp8=fp8), matrix(4, 2048, 1024, fp8=fp8))
    bias, load = empty(256, dtype=torch.float32), empty(4, dtype=torch.int64)
    experts = Experts(R1.moe, empty(256, 2048), bias, 0, *weights, load)
    for x in (empty(length, 2048) for length in lengths):
        cuda.moe.moe(x, experts, cuda.routing.choose_experts(x, experts) if len(x) == 8 else None, x)
    if len(lengths) > 1:
        biases = {"logit_bias": bias, "gate_up_bias": empty(4, 2048), "down_bias": empty(4, 2048)}
        clamped = replace(experts, bias=None, activation=Activation("clamped", 7.0), **biases)
        cuda.moe.moe(empty(8, 2048), replace(clamped, router=empty(264, 2048), has_shared=True))
        cuda.moe.moe(empty(8, 2048), replace(experts, has_shared=True))
        for length in lengths if fp8 else ():  # On Hopper, only such experts still reach Triton's FP8 tiles.
            cuda.moe.moe(empty(length, 2048), clamped)


def launch_projections(fp8):
    norm = cuda.pointwise.rms_norm_fp8 if fp8 else cuda.pointwise.rms_norm
    for length in (1, 16, 32, 64, 128, 384, 4096):
        x = norm(empty(length, 4096), empty(4096), 1e-6, empty(length, 4096))
        inner = cuda.linear.gated_linear(x, matrix(2 * 12288, 4096, fp8=fp8), None, fp8)
        cuda.linear.linear(inner, matrix(4096, 12288, fp8=fp8))
        cuda.linear.linear(x, matrix(1024, 4096, fp8=fp8), empty(1024))
        if length in (1, 4096):
            weight = matrix(2048, 4096, fp8=fp8)
            weight = replace(weight, row_scales=empty(2048, dtype=torch.float32)) if fp8 else weight
            cuda.linear.gated_linear(x, weight, None, fp8, Activation("gelu_tanh"))


def launch_packed():
    """Every plan, and every kind of weights."""
    codes, table = empty(1024, 2880, dtype=torch.uint8), empty(1024, 23)
    for length in (*cuda.packed_plan.PROJECTIONS, 4096):
        cuda.linear.gated_linear(empty(length, 2880), packing.pack_int4(codes, table, None, 128), None, False)
    for dtype, zeros in ((torch.float16, None), (torch.float16, table), (torch.bfloat16, table)):
        weight = packing.pack_int4(codes, table.to(dtype), zeros, 128)
        cuda.linear.linear(empty(1, 2880, dtype=dtype), weight, empty(1024, dtype=dtype))
    weight = packing.pack_mxfp4(codes, empty(1024, 90, dtype=torch.uint8))
    stack = replace(weight, values=weight.values[None], scales=weight.scales[None])
    routes = cuda.routing.Routes(integers(1), integers(1, 8), empty(8, 4))
    for load in cuda.packed_plan.EXPERTS:
        cuda.moe._multiply(empty(8, 2880), stack, empty(1, 1024), routes, load, Activation("clamped", 7.0))


def launch_the_rest():
    launch_packed()
    inputs, results = integers(4096, columns.INPUT_WIDTH), integers(4, columns.RESULT_WIDTH)
    for length in (4, 4096):
        for width, gated in ((64, None), (64, SILU), (512, Activation("gelu_tanh"))):
            y = empty(length, 2 * (4096 + width))
            cuda.lora.lora_expand(y, y[:, 8192:], LoraB(empty(8192, width), [4096] * 2, 16), inputs, gated)
    rows = Rows(integers(5, 64), integers(5, 5000), empty(5, 5000, dtype=torch.float32))
    for filtered in (False, True):
        cuda.sampling.draw(empty(4, 5000), inputs[:4], rows, integers(4, 157), filtered, results)
    cuda.sampling.accept(inputs[:4], 2, rows, results)
    for wanted in (None, integers(1)):
        cuda.signals.bump(1 << 40, wanted)
    for resumes in (False, True):
        cuda.signals._stamp[(1,)](*empty(2, 2, dtype=torch.int64), resumes)


def pretend(capability):
    """Returns what will hold the most shared memory that each kernel takes."""
    num_sms, kib = GPUS[capability]
    major, minor = divmod(capability, 10)
    gpu = SimpleNamespace(
        major=major, minor=minor, multi_processor_count=num_sms, shared_memory_per_block_optin=kib << 10
    )
    torch.cuda.get_device_properties = lambda device=None: gpu
    torch.cuda.get_device_capability = lambda device=None: (major, minor)
    torch.mm = lambda a, b, out_dtype=None, out=None: empty(len(a), b.shape[1], dtype=out_dtype or a.dtype)
    torch.addmm = lambda bias, a, b, out: out
    torch._scaled_mm = lambda a, b, *scales, out_dtype: torch.mm(a, b, out_dtype)
    flashinfer = mock.MagicMock()
    sys.modules.update(dict.fromkeys(("flashinfer", "flashinfer.jit", "flashinfer.green_ctx"), flashinfer))
    driver = mock.Mock(
        get_current_device=lambda: 0, get_current_target=lambda: GPUTarget("cuda", capability, 32)
    )
    triton.runtime.driver.set_active(driver)
    taken, run = {}, JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        taken[kernel.fn] = max(compiled.metadata.shared, taken.get(kernel.fn, 0))
        if "wgmma" in compiled.asm["ptx"]:
            races = find_races(disassemble(compiled.asm["cubin"]))
            assert not races, f"{kernel.fn.__name__} with {options} overwrites an operand in use: {races}"

    JITFunction.run = compile_only
    return taken


def all_kernels():
    """The functions of the kernels that no other kernel calls."""
    names = [each.name for each in pkgutil.iter_modules(cuda.__path__, f"{cuda.__name__}.")]
    modules = list(map(importlib.import_module, names))
    jitted = {each for module in modules for each in vars(module).values() if isinstance(each, JITFunction)}
    used = {name for each in jitted for name in each.fn.__code__.co_names}
    return {each.fn for each in jitted if each.fn.__name__ not in used}


def check(capability, quick):
    taken, kernels, has_fp8 = pretend(capability), all_kernels(), capability >= 89
    if quick and capability == 90:
        launch_packed()
    elif quick:
        launch_experts(fp8=False, lengths=[4096])
    else:
        for fp8 in (False, True)[: 1 + has_fp8]:
            for launch in (launch_experts, launch_projections, launch_attention):
                launch(fp8)
        launch_the_rest()
        unused = (set() if capability == 90 else HOPPER_ONLY) | (set() if has_fp8 else FP8_ONLY)
        missed = {each.__name__ for each in kernels - taken.keys()} - unused
        assert not missed, f"nothing here launches {missed}"
    limit = GPUS[capability][1] << 10
    too_large = {f"{each.__module__}.{each.__name__}": size for each, size in taken.items() if size > limit}
    assert not too_large, f"sm_{capability} has {limit} bytes of shared memory, less than {too_large}"
    print(f"sm_{capability}: {len(taken)} kernels take up to {max(taken.values())} of {limit} bytes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("capabilities", type=int, nargs="+", choices=GPUS)
    parser.add_argument("--quick", action="store_true", help="only the kernels that are most at risk")
    arguments = parser.parse_args()
    if len(arguments.capabilities) == 1:
        check(arguments.capabilities[0], arguments.quick)
    else:  # A process for each, since the kernels remember what the GPU can do.
        command = [sys.executable, "-m", __spec__.name, *["--quick"] * arguments.quick]
        sys.exit(max(subprocess.call([*command, str(each)]) for each in arguments.capabilities))
