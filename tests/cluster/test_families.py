"""Window and state groups through real processes: unequal splits, and a decoder that is killed."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.cluster.fragile import Answer, fragile_cluster
from tests.cluster.test_failures import REQUESTS, streams_under_way
from tests.cluster.test_parallel import EP, long, serve_and_check
from tests.models.test_hybrid_families import VARIANTS
from tests.support.oracle import Oracle

QUICK = ("gpt-oss", "qwen3.5-moe")
OTHERS = [name for name in VARIANTS if name not in QUICK]


def model_of(tiny, name):
    family, config = VARIANTS[name]
    return tiny(family, **config)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("gpt-oss", ("--prefill-tp", 1, "--decode-tp", 2)),
        ("qwen3.5-moe", ("--prefill-tp", 2, "--decode-tp", 1, "--fabric", "tcp")),
        long("gpt-oss", ("--prefill-tp", 4, "--decode-dp", 2, EP, "--fabric", "shm")),
        long("qwen3-next", ("--prefill-dp", 2, "--decode-tp", 4, EP)),
        long("gemma4-small", ("--prefill-dp", 2, "--decode-tp", 2)),
        *(long(name, ("--prefill-tp", 2, "--decode-tp", 1)) for name in OTHERS),
    ],
    ids=str,
)
def test_unequal_splits_equal_transformers(tiny, name, split):
    serve_and_check(model_of(tiny, name), "--device", "cpu", *split)


@pytest.mark.parametrize("name", ["qwen3.5-moe", *map(long, ["gpt-oss", *OTHERS])])
def test_streams_outlive_a_killed_decoder(tiny, name):
    model = model_of(tiny, name)
    with fragile_cluster(model, "--max-num-seqs", 16, prefillers=1, decoders=2, step_seconds=0) as cluster:
        with ThreadPoolExecutor(len(REQUESTS)) as pool:
            answers = list(
                pool.map(lambda each: Answer().read(cluster.grpc.generate(each[0], **each[1])), REQUESTS)
            )
        oracle = Oracle(model)
        references = [
            answer.check(oracle, *request) for answer, request in zip(answers, REQUESTS, strict=True)
        ]
        with streams_under_way(cluster, references):
            cluster.decoders[0].kill()
        assert cluster.metric("prefiller", "prefix_cache_hits_total") > 0
