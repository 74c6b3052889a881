"""Whatever comes in, a parser gives a value or a clear error. test_bad_requests.py fuzzes the HTTP bodies."""

import contextlib
import json

import grpc
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvbaton.bench.trace import read_trace
from kvbaton.core.errors import RequestError, StartupError
from kvbaton.router.api.schema import parse_object
from kvbaton.wire.v1 import router_pb2

fuzz = settings(
    max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


def mutations(*originals, pieces=()):
    """One of the originals, with a few stretches replaced."""
    edit = st.tuples(
        st.integers(0, 200), st.integers(0, 3), st.binary(max_size=3) | st.sampled_from([b"", *pieces])
    )

    def apply(data, edits):
        for where, length, new in edits:
            where %= len(data) + 1
            data = data[:where] + new + data[where + length :]
        return data

    return st.builds(apply, st.sampled_from(originals), st.lists(edit, min_size=1, max_size=3))


@fuzz
@given(
    mutations(
        b'{"a": ["\\ud83d\\ude00", 1.5e3, {"b": null}], "c": "\xc3\xa9"}', pieces=[b"NaN", b"999", b"\\ud800"]
    )
)
def test_json_that_is_accepted_can_be_sent_on(data):
    with contextlib.suppress(RequestError):
        json.dumps(parse_object(data, "it"), allow_nan=False, ensure_ascii=False).encode()


SAMPLING = {"max_tokens": 3, "n": 2, "top_p": 0.5, "logit_bias": {5: 1}, "logprobs": 1, "stop_token_ids": [9]}
CHAT = {"messages": [{"role": "user", "content": "hi"}], "template_kwargs_json": '{"a": 1}'}
CALLS = [
    router_pb2.GenerateRequest(**prompt, sampling=SAMPLING, stop=["x"]).SerializeToString()
    for prompt in ({"text": "the fox"}, {"token_ids": {"ids": [5, 6]}}, {"chat": CHAT})
]


def test_no_grpc_message_makes_the_router_fail(router):
    @fuzz
    @given(mutations(*CALLS))
    def check(data):
        try:
            list(generate(data, timeout=30))
        except grpc.RpcError as error:
            assert error.code().name in ("INVALID_ARGUMENT", "NOT_FOUND"), error
        assert "Traceback" not in router.log

    with grpc.insecure_channel(router.grpc_address) as channel:
        generate = channel.unary_stream("/kvbaton.v1.Router/Generate")
        check()


TRACE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-05-01 23:59:59.5,30,4\n0001-01-01T00:00+05:00,7,1\n"


@fuzz
@given(mutations(TRACE.encode(), TRACE.encode("utf-16"), pieces=[b'"', b",", b"\r", b"\0", b"-", b"0"]))
def test_a_trace_that_is_accepted_can_be_replayed(tmp_path, data):
    (tmp_path / "trace.csv").write_bytes(data)
    with contextlib.suppress(StartupError):
        arrivals = read_trace(tmp_path / "trace.csv")
        assert all(
            each.seconds >= 0 and each.prompt_tokens > 0 and each.output_tokens > 0 for each in arrivals
        )
