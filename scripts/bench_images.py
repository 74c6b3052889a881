"""Image requests with short answers: where the time goes, and requests/s beside batched transformers.

python -m scripts.bench_images MODEL [--requests N] [flags of `kvbaton serve`]
python -m scripts.bench_images MODEL --scaling-only
"""

import argparse
import json
import statistics
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from PIL import Image

from kvbaton.bench.private_cluster import private_cluster, read_metrics
from kvbaton.client import Client
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.vision import SizeLimits
from kvbaton.multimodal.images import decode
from tests.support.vision import asking, file_of, photo

QUESTION, ANSWER, SIZE = "What is in this picture?", 16, (1024, 768)
ALONE = 8
"""Requests that are timed one at a time, before the load and again after it."""
STAGES = {
    "prefiller: decode, scale and cut the image": ("prefiller", "image_cut"),
    "prefiller: encoder and language model": ("prefiller", "request_prefill_time"),
    "last layer to last write": ("prefiller", "kv_transfer_tail"),
    "decoder: first step": ("decoder", "first_step"),
    "to the first token, at the router": ("router", "time_to_first_token"),
    "to the last token, at the router": ("router", "e2e_request_latency"),
}


def compare_scaling(model, files):
    """Ours also cuts the tiles. Pillow only scales, to SmolVLM's grid and then to its thumbnail."""
    vision = Checkpoint(model).vision
    plan = vision.plan(*SIZE, vision.limits(SizeLimits()), low_detail=False)
    grid, thumbnail = (plan.edge, plan.edge * SIZE[1] // SIZE[0]), (vision.low_detail_edge,) * 2
    lanczos = Image.Resampling.LANCZOS
    ways = {
        "kvbaton": lambda image: vision.cut(image, plan.edge, plan.tiles),
        "Pillow": lambda image: image.resize(grid, lanczos).resize(thumbnail, lanczos),
    }
    for name, way in ways.items():
        elapsed, of_cores = [], []
        for image in map(decode, files):
            start, cpu_start = time.perf_counter(), time.process_time()
            way(image)
            elapsed.append(1000 * (time.perf_counter() - start))
            of_cores.append(1000 * (time.process_time() - cpu_start))
        print(f"{name}: {statistics.median(elapsed):.1f} ms, {statistics.median(of_cores):.1f} of CPU time")


def ours(argv, files, alone, clients):
    with private_cluster(argv) as serve, Client(serve.grpc_address) as client:
        urls = {node.role: node.metrics_url for node in client.cluster().nodes}
        urls["router"] = f"http://{serve.http_address}/metrics"

        def ask(data):
            body = {
                "messages": asking(QUESTION, data),
                "max_tokens": ANSWER,
                "ignore_eos": True,
                "temperature": 0,
            }
            url = f"http://{serve.http_address}/v1/chat/completions"
            with urllib.request.urlopen(url, json.dumps(body).encode()) as response:
                return json.load(response)["usage"]

        def print_stages(title, images):
            before = {role: read_metrics(url) for role, url in urls.items()}
            assert all(ask(each)["completion_tokens"] == ANSWER for each in images)
            print(title)
            for stage, (role, name) in STAGES.items():
                if "prefiller" in urls or role == "router":
                    total = f"{name}_seconds_sum"
                    spent = read_metrics(urls[role])[total] - before[role][total]
                    print(f"  {1000 * spent / len(images):8.1f} ms  {stage}")

        print("a request:", ask(alone[0]))
        # A node keeps the tiles of its latest images, so its first ones each take memory that is new to it.
        print_stages("one at a time, on new nodes:", alone[1 : 1 + ALONE])
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(ask, files))
        rate = len(files) / (time.perf_counter() - start)
        print_stages("one at a time, after the load:", alone[1 + ALONE :])
        return rate


@torch.inference_mode()
def theirs(model, files, batch):
    """With four threads preparing batches ahead of the GPU, and with all batches prepared beforehand."""
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    processor, config = (
        each.from_pretrained(model) for each in (transformers.AutoProcessor, transformers.AutoConfig)
    )
    network = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype).to(device).eval()
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def prepare(start):
        images = [[decode(each)] for each in files[start : start + batch]]
        return processor(text=[text] * len(images), images=images, return_tensors="pt")

    def answer(inputs):
        on_device = {name: each.to(device) for name, each in inputs.items()}
        network.generate(**on_device, min_new_tokens=ANSWER, max_new_tokens=ANSWER, do_sample=False).cpu()
        return inputs

    answer(prepare(0))
    start = time.perf_counter()
    with ThreadPoolExecutor(4) as pool:
        prepared = [answer(each) for each in pool.map(prepare, range(0, len(files), batch))]
    middle = time.perf_counter()
    for each in prepared:
        answer(each)
    return len(files) / (middle - start), len(files) / (time.perf_counter() - middle)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument(
        "--batch", type=int, default=32, help="of transformers; kvbaton has twice the clients"
    )
    parser.add_argument("--scaling-only", action="store_true", help="time SmolVLM's, which needs no GPU")
    given, flags = parser.parse_known_args()
    seeds = range(given.requests + 1 + 2 * ALONE)
    with ThreadPoolExecutor() as makers:
        made = list(makers.map(lambda seed: file_of(photo(*SIZE, seed), "JPEG"), seeds))
    together, alone = made[: given.requests], made[given.requests :]
    if given.scaling_only:
        compare_scaling(given.model, made)
        raise SystemExit
    for name, split in (("split", []), ("colocated", ["--prefillers", "0"])):
        rate = ours([given.model, *flags, *split], together, alone, 2 * given.batch)
        print(f"kvbaton, {name}: {rate:.1f} requests/s", flush=True)
    rates = theirs(given.model, together, given.batch)
    print(
        f"transformers, batches of {given.batch}: {rates[0]:.1f} requests/s, "
        f"or {rates[1]:.1f} without preparing images"
    )
