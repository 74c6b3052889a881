"""`python -m tests.released.record` writes data/ from the released commit. Run it only to pin more."""

import json
import tempfile
from pathlib import Path

from tests.released import running
from tests.released.configs import CONFIGS, save_config
from tests.released.release import DATA, unpack
from tests.support.checkpoints import save_tiny

DIGEST = "import sys, kvbaton.models.checkpoint as c; print(c.Checkpoint(sys.argv[1]).config.digest)"


def write(name, entries):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(scratch):
    released = unpack(scratch / "released")
    for name, entries in released.describe().items():
        write(name, entries)
    digests = {name: released.python("-c", DIGEST, save_config(scratch, name)).strip() for name in CONFIGS}
    write("digests", digests)

    model = save_tiny(scratch / "tiny", "qwen3", max_position_embeddings=2048)
    with running.nodes_of(released, model) as nodes, running.router_of(released, model, *nodes) as cluster:
        write("routes", running.routes(cluster))
        write("metrics", running.metrics(cluster))
        load = "--requests 8 --request-rate 20 --random-input-len 40 --random-output-len 8"
        load += " --goodput ttft:2000 tpot:100"
        output = ["--label", "released", "--output", DATA / "bench_serve.json"]
        released.python(
            "-m", "kvbaton", "bench", "serve", "--url", cluster.client.base_url, *load.split(), *output
        )
    node = "--device cpu --num-blocks 512 --max-num-seqs 4 --max-num-batched-tokens 64"
    released.python(
        "-m", "kvbaton", "bench", "profile", model, *node.split(), "--output", DATA / "bench_profile.json"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder))
