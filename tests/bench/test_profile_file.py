"""What a profile that was edited by hand may hold."""

import json

import pytest

from kvbaton.bench.profile_file import Profile
from kvbaton.core.errors import StartupError
from tests.released.release import pinned


def load(folder, content):
    (folder / "profile.json").write_text(json.dumps(content))
    return Profile.load(folder / "profile.json")


def test_counts_are_rounded_up_and_other_keys_passed_over(tmp_path):
    content = pinned("bench_profile") | {"pages": 100.2, "request_ms": 0.5, "note": "scaled"}
    content["decode"][0]["context"] = 30.5
    profile = load(tmp_path, content)
    assert (profile.pages, profile.request_ms, profile.decode[0].context) == (101, 0.5, 31)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"pages": -0.5}, "pages is -0.5"),
        ({"gpus": True}, "gpus is True"),
        ({"request_ms": float("nan")}, "request_ms is nan"),
        ({"decode": [{"tokens": 1, "context": 0}]}, "missing required field `ms`"),
    ],
)
def test_a_bad_value_is_named(tmp_path, changes, complaint):
    with pytest.raises(StartupError, match=complaint):
        load(tmp_path, pinned("bench_profile") | changes)


def test_a_missing_field_is_named(tmp_path):
    content = {key: value for key, value in pinned("bench_profile").items() if key != "device"}
    with pytest.raises(StartupError, match="missing required field `device`;"):
        load(tmp_path, content)
