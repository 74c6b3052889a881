"""Images through the router, against transformers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from kvbaton.client import Client
from tests.support.checkpoints import GPU_SHAPE
from tests.support.cluster import Cluster, Process
from tests.support.vision import (
    REAL_VISION_MODEL,
    VisionOracle,
    asking,
    chat,
    check_chat,
    file_of,
    photo,
    save_tiny_vision,
)

HOSTED = photo(70, 50, seed=9)
PLACES = {
    "points": "point",
    "boxes": "box",
    "outlines": "outline",
    "point_2d": "point_2d",
    "bbox_2d": "bbox_2d",
}


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        _, kind, port = f"{self.path}/".split("/")[:3]
        self.send_response({"moved": 302, "gone": 404}.get(kind, 200))
        self.send_header("Location", f"http://127.0.0.1:{port}/photo")
        self.end_headers()
        self.wfile.write(bytes(17 << 20) if kind == "huge" else file_of(HOSTED))

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """One that the operator lists, and one that is not."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Host) for _ in range(2)]
    for server in servers:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_vision(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def oracle(model):
    return VisionOracle(model)


@pytest.fixture(scope="module")
def serve(model, hosts):
    # Chunks end inside tiles.
    flags = ("--device", "cpu", "--max-num-batched-tokens", 40, "--max-num-seqs", 4, "--prefill-tp", 2)
    media = (
        "--allowed-media-domains",
        f"127.0.0.1:{hosts[0].server_port}",
        "--limit-mm-per-prompt",
        '{"image": 3}',
    )
    with Process("serve", model, *flags, *media) as serve:
        yield serve


@pytest.fixture
def cluster(serve):
    yield (cluster := Cluster(serve).wait_until_ready(2))
    cluster.wait_until_clean()


def work(cluster):
    cluster.wait_until_clean()
    names = [
        ("prefiller", "image_tiles_total"),
        ("decoder", "image_tiles_total"),
        ("prefiller", "kv_sent_bytes_total"),
    ]
    return [cluster.metric(*each) for each in names]


def test_requests_with_several_images_at_once_equal_transformers(cluster, oracle):
    sets = [
        [photo(90 + 40 * seed, 130, 10 * seed + each) for each in range(1 + seed % 3)] for seed in range(6)
    ]
    sets.append([sets[0][0]] * 2)
    with ThreadPoolExecutor(len(sets)) as pool:
        answers = list(pool.map(lambda images: chat(cluster, asking("What?", *map(file_of, images))), sets))
    for images, (prompt, tokens, logprobs, _) in zip(sets, answers, strict=True):
        assert prompt == oracle.show("What?", *images)
        oracle.check(prompt, tokens, logprobs)
    assert work(cluster)[1] == 0


def test_a_second_question_encodes_nothing_and_another_image_shares_nothing(cluster, oracle):
    first, other = photo(200, 120, seed=100), photo(200, 120, seed=100, colour="blue")
    start = work(cluster)
    check_chat(cluster, oracle, "What is it?", first)
    before = work(cluster)
    again = check_chat(cluster, oracle, "Is it?", first)
    after = work(cluster)
    assert before[0] - start[0] == 7
    assert after[:2] == before[:2]
    assert after[2] - before[2] <= (before[2] - start[2]) / 4  # Only from the page in which the image ends.
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] >= 7 * 16
    assert (
        check_chat(cluster, oracle, "What is it?", other)["usage"]["prompt_tokens_details"]["cached_tokens"]
        == 0
    )


def test_a_decoder_encodes_when_it_prefills_itself(cluster, oracle):
    image, before = photo(80, 80, seed=101), work(cluster)
    prompt, tokens, logprobs, _ = chat(
        cluster, asking("So?", file_of(image), detail="low"), prompt_logprobs=0, n=1
    )
    assert prompt == oracle.show("So?", image, size={"longest_edge": 64})
    oracle.check(prompt, tokens, logprobs)
    assert work(cluster) == [before[0], before[1] + 1, before[2]]


def test_grpc_takes_bytes_and_a_listed_host_is_fetched_from(serve, cluster, oracle, hosts):
    port = hosts[0].server_port
    answer = check_chat(cluster, oracle, "Hm?", HOSTED, files=[f"http://127.0.0.1:{port}/moved/{port}"])
    with Client(serve.grpc) as client:
        messages = [{"role": "user", "content": "Hm?", "images": [file_of(HOSTED, "BMP")]}]
        tokens = [
            token
            for part in client.generate(messages, max_tokens=8, temperature=0)
            for token in part.token_ids
        ]
    assert tokens == answer["choices"][0]["token_ids"]


def test_what_cannot_be_served_is_refused_with_its_cause(cluster, hosts):
    (listed, other), good = (f"http://127.0.0.1:{each.server_port}" for each in hosts), file_of(HOSTED)
    for messages, cause in [
        (asking("?", f"{other}/photo"), "--allowed-media-domains"),
        (asking("?", f"{listed}/moved/{hosts[1].server_port}"), "--allowed-media-domains"),
        (asking("?", f"{listed}/gone"), "status 404"),
        (asking("?", f"{listed}/huge"), "bytes together"),
        (asking("?", "photo.png"), "must begin with"),
        (asking("?", "data:image/png;base64,A"), "not valid base64"),
        (asking("?", b"<svg/>"), "none of these formats"),
        (asking("?", good[:-40]), "cut short"),
        (asking("?", *[good] * 4), "the limit is 3"),
        (asking("<image>?", good), "take it out of the text"),
    ]:
        response = cluster.client.post("/v1/chat/completions", json={"messages": messages})
        assert (response.status_code, cause in response.text) == (400, True), response.text
    assert not hosts[1].asked


@pytest.mark.parametrize("shape", PLACES)
def test_spatial_answers_have_their_shape_and_the_example_draws_them(cluster, shape):
    from examples.draw_answer import draw

    tokenize = cluster.client.post
    ends = {
        tokenize("/tokenize", json={"prompt": each}).json()["tokens"][0]: bias
        for each, bias in ((",", -40), ("{", 40), ('"', 40))
    }
    settings = {"structured_outputs": {"spatial": shape}, "max_tokens": 200, "logit_bias": ends}
    [found] = json.loads(
        chat(cluster, asking("Where?", file_of(HOSTED)), **settings)[3]["choices"][0]["message"]["content"]
    )
    assert set(found) == {"label", PLACES[shape]}
    assert draw(Image.new("RGB", (300, 300)), [found]).getchannel("R").getbbox()


@pytest.mark.long
def test_the_real_model_equals_transformers():
    edge, oracle = {"size": {"longest_edge": 640}}, VisionOracle(REAL_VISION_MODEL)
    flags = ("--device", "cpu", "--mm-processor-kwargs", json.dumps(edge), "--max-num-batched-tokens", 100)
    with Process("serve", REAL_VISION_MODEL, *flags) as serve:
        cluster = Cluster(serve).wait_until_ready(2)
        answer = check_chat(cluster, oracle, "What colour is the ellipse?", photo(700, 300), processing=edge)
        assert "red" in answer["choices"][0]["message"]["content"].lower()
        images, question = [photo(200, 300, 1, "blue"), photo(64, 48, 2, "green")], "Describe both."
        prompt, tokens, logprobs, _ = chat(cluster, asking(question, *map(file_of, images), detail="low"))
        assert prompt == oracle.show(question, *images, size={"longest_edge": 512})
        oracle.check(prompt, tokens, logprobs)
        assert work(cluster)[:2] == [5, 0]


@pytest.mark.gpu
def test_on_a_gpu_images_cross_the_split(tmp_path):
    oracle = VisionOracle(save_tiny_vision(tmp_path, gain=0.8, **GPU_SHAPE))
    with Process(
        "serve", tmp_path, "--num-blocks", 256, "--max-num-seqs", 8, "--max-num-batched-tokens", 72
    ) as serve:
        cluster = Cluster(serve).wait_until_ready(2)
        for seed in range(3):
            check_chat(cluster, oracle, "What?", photo(150, 100, seed), photo(60, 200, seed), bf16=True)
        assert work(cluster)[:2] == [3 * (7 + 4), 0]
