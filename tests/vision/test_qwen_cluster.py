"""Qwen's images through the router, from a prefiller of two ranks to a decoder of one."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from examples import draw_answer
from tests.support.cluster import Cluster, Process
from tests.support.vision import QwenOracle, asking, chat, check_chat, file_of, photo, save_tiny_qwen

FLAGS = ("--device", "cpu", "--max-num-batched-tokens", 40, "--max-num-seqs", 4)


@pytest.fixture(scope="module", params=["qwen3_vl", pytest.param("qwen3_5_moe", marks=pytest.mark.long)])
def model(request, tmp_path_factory):
    return save_tiny_qwen(tmp_path_factory.mktemp("qwen"), request.param)


@pytest.fixture(scope="module")
def oracle(model):
    return QwenOracle(model)


@pytest.fixture(scope="module")
def serve(model):
    with Process("serve", model, *FLAGS, "--prefill-tp", 2, "--mm-processor-kwargs.min_pixels", 256) as serve:
        yield serve


@pytest.fixture
def cluster(serve):
    yield (cluster := Cluster(serve).wait_until_ready(2))
    cluster.wait_until_clean()


def test_images_of_any_size_at_once_equal_transformers(cluster, oracle):
    sets = [[photo(3, 5)], [photo(400, 90, 1), photo(41, 77, 2)], [photo(64, 64, 3), photo(64, 64, 4)]]
    with ThreadPoolExecutor(len(sets)) as pool:
        answers = list(pool.map(lambda images: chat(cluster, asking("What?", *map(file_of, images))), sets))
    for images, (prompt, tokens, logprobs, _) in zip(sets, answers, strict=True):
        assert prompt == oracle.show("What?", *images)
        oracle.check(prompt, tokens, logprobs)
    check_chat(cluster, oracle, "And what else?", *sets[1])
    assert [cluster.metric(role, "image_tiles_total") for role in ("prefiller", "decoder")] == [5, 0]


def test_what_cannot_be_served_is_refused_with_its_cause(cluster):
    video = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
    for messages, cause in [
        (asking("?", file_of(photo(1608, 8))), "over 200 times as long"),
        (asking("<|image_pad|>?", file_of(photo(8, 8))), "take it out of the text"),
        (asking("?", *[file_of(photo(100, 100))] * 16), "maximum context length"),
        ([{"role": "user", "content": [video]}], "video_url"),
    ]:
        response = cluster.client.post("/v1/chat/completions", json={"messages": messages})
        assert (response.status_code, cause in response.text) == (400, True), response.text


@pytest.mark.parametrize("shape", draw_answer.QUESTIONS)
def test_the_example_asks_for_qwens_shapes_and_draws_them(serve, cluster, shape):
    image = photo(90, 60)
    found = draw_answer.ask(f"http://{serve.http}", file_of(image), "the ellipse", shape)
    assert all(list(each) == [shape, "label"] for each in found)
    assert (draw_answer.draw(image.copy(), found) != image) == bool(found)
