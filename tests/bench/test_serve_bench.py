import json
import time

import pytest

from kvbaton.bench.trace import Arrival, read_trace
from kvbaton.cli.main import main
from kvbaton.errors import StartupError
from kvbaton.wire.v1 import node_pb2
from tests.router.fakes import FakeNode, RouterProcess, tokens
from tests.text.tokenizer_kinds import write_checkpoint

TRACE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-05-01 23:59:59.5000000,30,4
2024-05-02 00:00:00.2500000,7,1
2024-05-02 00:00:01.5000000,100,6
"""
ARRIVALS = [Arrival(0, 30, 4), Arrival(0.75, 7, 1), Arrival(2, 100, 6)]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    model = write_checkpoint(tmp_path_factory.mktemp("model"), kind=None)
    decoder = FakeNode(model)
    router = RouterProcess(model, "--decode", decoder.address, "--api-key", "key")
    router.http.headers["Authorization"] = "Bearer key"
    try:
        yield router.wait_until_ready(), decoder
    finally:
        router.stop()
        decoder.stop()


@pytest.fixture
def decoder(cluster):
    cluster[1].reset()
    return cluster[1]


@pytest.fixture
def bench(cluster, tmp_path):
    def run(*flags):
        trace, output = tmp_path / "trace.csv", tmp_path / "results.json"
        trace.write_text(TRACE)
        status = main(
            [
                "bench",
                "serve",
                "--url",
                cluster[0].url,
                "--api-key",
                "key",
                "--trace",
                str(trace),
                "--output",
                str(output),
                *flags,
            ]
        )
        return status, json.loads(output.read_text())

    return run


def test_a_replay_keeps_to_the_traces_lengths_and_clock_without_waiting_for_answers(bench, decoder, capsys):
    arrived = []

    def answer_when_all_are_in(_):
        arrived.append(time.monotonic())
        waiting = decoder.submits if len(arrived) == 3 else []
        return [token for submit in waiting for token in tokens(submit, [9] * submit.sampling.max_tokens)]

    decoder.script = answer_when_all_are_in
    status, results = bench("--speedup", "2")
    asked = [(len(s.prompt), s.sampling.max_tokens, s.sampling.ignore_eos) for s in decoder.submits]
    assert asked == [(30, 4, True), (7, 1, True), (100, 6, True)]
    assert 0.5 < arrived[2] - arrived[0] < 1.9
    assert (status, results["version"], results["failed"]) == (0, 1, 0)
    assert (results["prompt_tokens"], results["output_tokens"]) == (137, 11)
    assert results["ttft_ms"]["max"] > 990
    assert results["itl_ms"]["p50"] < 100
    assert "3 requests in" in capsys.readouterr().out


def test_prompts_depend_on_the_seed_alone(bench, decoder):
    for seed in "112":
        bench("--requests", "1", "--seed", seed)
    first, again, other = (submit.prompt for submit in decoder.submits)
    assert first == again != other


def test_short_and_refused_answers_are_failures(bench, decoder):
    decoder.script = lambda submit: (
        [node_pb2.Failure(request=submit.request, code=8, message="full")]
        if len(submit.prompt) == 100
        else tokens(submit, [9])
    )
    status, results = bench("--speedup", "100")
    short, refused = results["errors"]
    assert (status, results["failed"], results["output_tokens"], results["itl_ms"]) == (1, 2, 1, None)
    assert short == "got 1 tokens instead of 4"
    assert refused.startswith("HTTP 429")
    assert results["refusal_ms"]["max"] > 0


@pytest.mark.parametrize(
    "data",
    [
        TRACE.encode(),
        TRACE.replace("\n", "\r\n").encode("utf-8-sig"),
        TRACE.replace(",", "\t").encode("utf-16"),
        ("My trace\n\n" + TRACE.replace(",", ";").replace(".", ",") + ";;\n").encode(),
        TRACE.lower().replace("0000,", "Z, ").replace(" 0", "T0").encode(),
        "\n".join(TRACE.splitlines()[i] for i in (0, 3, 1, 2)).encode(),
    ],
    ids=["plain", "windows", "utf-16 with tabs", "spreadsheet", "iso", "unsorted"],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, data):
    (tmp_path / "trace.csv").write_bytes(data)
    assert read_trace(tmp_path / "trace.csv") == ARRIVALS


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "header names"),
        (TRACE.splitlines()[0], "no requests"),
        (TRACE.replace(",7,", ",1.000,"), "line 3: ContextTokens is '1.000'"),
        (TRACE.replace(",7,", ",1,234,"), "line 3: it has 4 cells"),
        (TRACE.replace(",7,1", ",7"), "line 3: GeneratedTokens is ''"),
        (TRACE.replace("2024-05-01", "01/05/2024"), "line 2: TIMESTAMP is '01/05/2024"),
    ],
)
def test_a_trace_that_is_unclear_is_refused_with_its_line(tmp_path, text, complaint):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(StartupError, match=complaint):
        read_trace(tmp_path / "trace.csv")
