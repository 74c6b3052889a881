"""Times a layer's routing and FP8 experts against the GPU's memory bandwidth: python -m scripts.bench_experts

Several layers run in one CUDA graph, so that none finds its weights in the L2 cache. A figure is the time in
which a large copy moves as many bytes as the chosen experts have, divided by the layer's time.
"""

import argparse
from dataclasses import replace

import torch

from kvbaton.kernels.cuda.moe import moe
from kvbaton.kernels.interface import Experts, Matrix
from kvbaton.kernels.shapes import FP8_BLOCK
from kvbaton.models.config import ModelConfig
from scripts.bench_moe import DEVICE, DTYPE, copy_bytes_per_ms, count_touched, milliseconds
from scripts.write_shape import SHAPES

LAYERS = 6
SKEWS = {"even": 0.0, "skewed": 1.0}
"""The spread of the experts' own popularity, where that of a token's logits is one."""


def random_matrix(count, n, k):
    values = torch.randn(n, k, device=DEVICE).to(torch.float8_e4m3fn).repeat(count, 1, 1)
    return Matrix(values, torch.full((count, n // FP8_BLOCK, k // FP8_BLOCK), k**-0.5, device=DEVICE))


def random_layer(config):
    count, size, hidden = config.moe.num_experts, config.moe.expert_size, config.hidden_size
    return Experts(
        config=config.moe,
        router=torch.randn(count, hidden, dtype=DTYPE, device=DEVICE) * hidden**-0.5,
        bias=torch.zeros(count, device=DEVICE) if config.moe.num_groups > 1 else None,
        first=0,
        gate_up=random_matrix(count, 2 * size, hidden),
        down=random_matrix(count, hidden, size),
        load=torch.zeros(count, dtype=torch.int64, device=DEVICE),
        logit_bias=torch.randn(count, device=DEVICE),
    )


def capture(layers, num_tokens, skew):
    """The graph, what it reads and so must outlive it, and the bytes of the experts that it touches."""
    x = torch.randn(num_tokens, layers[0].router.shape[1], dtype=DTYPE, device=DEVICE)
    layers = [replace(each, logit_bias=skew * each.logit_bias) for each in layers]
    num_touched = sum(count_touched(x, each) for each in layers)
    moe(x, layers[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for each in layers:
            moe(x, each)
    expert_bytes = layers[0].gate_up.values[0].nbytes + layers[0].down.values[0].nbytes
    return graph, (x, layers), num_touched * expert_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, nargs="+", default=[8, 32, 128, 256])
    arguments = parser.parse_args()
    torch.manual_seed(0)
    bandwidth = copy_bytes_per_ms()
    print(f"{torch.cuda.get_device_name()}: a copy reads and writes {bandwidth / 1e9:.2f} TB/s")
    for name in ("30b-fp8", "r1-rank"):
        layers = [random_layer(ModelConfig.parse(SHAPES[name])) for _ in range(LAYERS)]
        for routing, skew in SKEWS.items():
            for num_tokens in arguments.tokens:
                graph, _inputs, num_bytes = capture(layers, num_tokens, skew)
                ms = milliseconds(graph.replay)
                share = num_bytes / bandwidth / ms
                case = f"{name}, {routing}, {num_tokens} tokens"
                print(f"{case}: {1000 * ms / LAYERS:.1f} us, {share:.2f} of the limit")


if __name__ == "__main__":
    main()
