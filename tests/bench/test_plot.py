import json

import pytest

from kvbaton.bench.plot import draw
from kvbaton.cli.main import main

MS = {"mean": 80.0, "p50": 73.0, "p90": 142.0, "p99": 240.0, "max": 300.0}
OLDEST = {
    "version": 1,
    "model": "m",
    "trace": "t.csv",
    "speedup": 1.0,
    "seed": 1,
    "requests": 2,
    "failed": 0,
    "errors": {},
    "seconds": 2.0,
    "prompt_tokens": 8,
    "output_tokens": 2,
    "prompt_tokens_per_second": 4.0,
    "output_tokens_per_second": 1.0,
    "ttft_ms": MS,
    "itl_ms": None,
    "e2e_ms": MS,
    "refusal_ms": None,
}
"""Only the keys that version 1 has always had."""


def plot(folder, *contents):
    paths = [folder / f"run{index}.json" for index in range(len(contents))]
    for path, content in zip(paths, contents, strict=True):
        path.write_text(json.dumps(content))
    return main(["bench", "plot", *map(str, paths), "--output", str(folder / "plot.svg")])


def test_the_oldest_results_are_drawn_beside_new_ones_and_a_label_stays_text(tmp_path):
    newer = OLDEST | {"label": r"$\no{$ <b>", "itl_ms": MS, "goodput": {"per_second": 3.5}, "failed": 1}
    assert plot(tmp_path, OLDEST, newer) == 0
    picture = (tmp_path / "plot.svg").read_text()
    assert all(text in picture for text in ("run0", r"$\no{$ &lt;b&gt; (1 failed)", "3.5", "240"))


def test_runs_that_share_a_label_become_a_curve_over_the_rate():
    runs = [
        OLDEST | {"label": label, "request_rate": rate, "ttft_ms": MS | {"p50": p50}}
        for label, rate, p50 in (("split", 8, 30), ("colocated", 2, 10), ("split", 2, 20))
    ]
    medians = draw(runs).axes[0].lines[::2]
    assert [line.get_xydata().tolist() for line in medians] == [[[2, 20], [8, 30]], [[2, 10]]]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (OLDEST | {"version": 2}, "has version 2"),
        ([], "has no version"),
        ({"version": 1, "readings": []}, "does not hold the results"),
        (OLDEST | {"ttft_ms": {"p50": "fast"}}, "does not hold the results"),
    ],
)
def test_other_files_are_refused(tmp_path, capsys, content, complaint):
    assert plot(tmp_path, content) == 1
    assert complaint in capsys.readouterr().err
