import argparse
import gzip
import json

import numpy as np
import pytest

from kvbaton.bench.trace import Arrival, read_trace
from kvbaton.bench.workload import add_workload_arguments, make_prompt, read_workload
from kvbaton.core.errors import StartupError

TRACE = """TIMESTAMP,ContextTokens,GeneratedTokens
2024-05-01 23:59:59.5000000,30,4
2024-05-02 00:00:00.2500000,7,1
2024-05-02 00:00:01.5000000,100,6
"""
ARRIVALS = [Arrival(0, 30, 4), Arrival(0.75, 7, 1), Arrival(2, 100, 6)]
RECORDS = [
    {"timestamp": 1000, "input_length": 600, "output_length": 4, "hash_ids": [7, 8]},
    {"timestamp": 1750, "input_length": 520, "output_length": 1, "hash_ids": [7, 9]},
    {"timestamp": 3000, "input_length": 100, "output_length": 6},
]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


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
        (LINES[:-9], "line 3: not valid JSON"),
        (LINES.replace("520", "true"), "line 2: input_length is 'True'"),
        (LINES.replace("1750", "NaN"), "line 2: timestamp is nan"),
        (LINES.replace('"output_length": 1,', ""), "line 2: it has no output_length"),
        (LINES.replace("[7, 9]", "[1, 2, 3, 4]"), "line 2: 4 hash_ids of 512 tokens do not fit"),
        (LINES + "7", "line 4: a request must be an object"),
    ],
)
def test_a_trace_that_is_unclear_is_refused_with_its_line(tmp_path, text, complaint):
    (tmp_path / "trace.csv").write_text(text)
    with pytest.raises(StartupError, match=complaint):
        read_trace(tmp_path / "trace.csv")


@pytest.mark.parametrize(
    "data",
    [
        LINES.encode(),
        gzip.compress(LINES.encode()),
        ("# turns\r\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-16"),
        json.dumps(RECORDS, indent=2).encode("utf-8-sig"),
        LINES.replace("600", '"600"').replace("520", "520.0").replace("[7, 9]", '["7", "9"]').encode(),
    ],
    ids=["plain", "gzip", "windows", "array", "numbers"],
)
def test_json_lines_read_the_same_however_they_were_saved(tmp_path, data):
    (tmp_path / "trace").write_bytes(data)
    expected = [Arrival(0, 600, 4, (0, 1)), Arrival(0.75, 520, 1, (0, 2)), Arrival(2, 100, 6)]
    assert read_trace(tmp_path / "trace") == expected


def shared(*prompts):
    return next(i for i, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)


def workload(flags):
    parser = argparse.ArgumentParser()
    add_workload_arguments(parser, "")
    return read_workload(parser.parse_args(flags.split()), 4000)[0]


@pytest.mark.parametrize(("burstiness", "variation"), [("0.25", 2), ("1", 1), ("inf", 0)])
def test_synthetic_load_has_the_rate_and_the_bursts_asked_for(burstiness, variation):
    gaps = np.diff([each.seconds for each in workload(f"--request-rate 50 --burstiness {burstiness}")])
    assert gaps.mean() == pytest.approx(1 / 50)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, abs=0.15)


def test_synthetic_prompts_vary_in_length_and_share_only_their_prefix():
    arrivals = workload("--random-input-len 100 --random-range-ratio 0.2 --random-prefix-len 30")
    assert {each.prompt_tokens for each in arrivals} == set(range(110, 151))
    prompts = [make_prompt(each, index, 1).tolist() for index, each in enumerate(arrivals[:3])]
    assert shared(*prompts) == 30


def test_a_trace_is_scaled_to_a_request_rate(tmp_path):
    (tmp_path / "trace").write_text(TRACE)
    assert [each.seconds for each in workload(f"--trace {tmp_path}/trace --request-rate 4")] == [
        0,
        0.1875,
        0.5,
    ]
