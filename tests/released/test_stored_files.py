"""Files that the first release wrote or read still open, with nothing lost."""

import json

import pytest

from kvbaton.bench.profile_file import Profile
from kvbaton.bench.results import read_results
from kvbaton.cli.main import parse
from tests.released.release import DATA, TODAY, broken, pinned


def test_a_result_is_read_whole_and_plotted(tmp_path):
    assert broken(pinned("bench_serve"), read_results(DATA / "bench_serve.json")) == []
    TODAY.python("-m", "kvbaton", "bench", "plot", DATA / "bench_serve.json", "--output", tmp_path / "a.svg")
    drawn = (tmp_path / "a.svg").read_text()
    for text in ("released", "time to first token", "inter-token latency", "output tokens", "goodput"):
        assert text in drawn


def test_a_profile_is_read_whole(tmp_path):
    Profile.load(DATA / "bench_profile.json").save(tmp_path / "again.json")
    assert broken(pinned("bench_profile"), json.loads((tmp_path / "again.json").read_text())) == []


def test_a_profile_is_planned_with(tiny, tmp_path):
    load = ["--decoders", 1, "--prefillers", 1, "--requests", 50, "--request-rate", 1]
    load += ["--random-input-len", 100, "--random-output-len", 20]
    files = ["--profile", DATA / "bench_profile.json", "--output", tmp_path / "plan.json"]
    TODAY.python("-m", "kvbaton", "plan", tiny(), *load, *files)
    plan, profile = json.loads((tmp_path / "plan.json").read_text()), pinned("bench_profile")
    assert plan["device"] == profile["device"]
    assert plan["itl_ms"]["p50"] == pytest.approx(profile["decode"][0]["ms"], rel=0.3)


@pytest.mark.parametrize("by_variable", [False, True])
def test_a_config_file_means_what_its_flags_do(by_variable):
    typed = (
        "serve Qwen/Qwen3-8B --served-model-name qwen default --prefillers 2 --decoders 3 --decode-tp 2 "
        "--port 8080 --policy round-robin --max-model-len 32000 --gpu-memory-utilization 0.85 "
        "--no-enable-prefix-caching --enable-log-requests --trust-remote-code --api-key first second"
    )
    argv = [*typed.split(), "--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}']
    path = str(DATA / "cluster.yaml")
    read = (
        parse(["serve"], {"KVBATON_CONFIG": path}) if by_variable else parse(["serve", "--config", path], {})
    )
    assert vars(read) | {"config": None} == vars(parse(argv, {}))
