import json
import random
from dataclasses import replace

import pytest
from msgspec import structs, to_builtins

from kvbaton.bench.profile_file import Profile, Reading, StepTimes, shape_of
from kvbaton.bench.slo import Latencies
from kvbaton.bench.trace import Arrival
from kvbaton.bench.workload import rate_of, sped_up
from kvbaton.cli.main import main
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.plan import node
from kvbaton.plan.cluster import Deployment, Setup, Simulator
from kvbaton.plan.node import MESSAGE_SECONDS
from kvbaton.plan.search import PRECISION, Search
from tests.text.tokenizer_kinds import write_checkpoint


def profile(pair_ms=0.0, **changes):
    """A device whose step takes 10 ms, and 0.1 more for each token, or for each stream but one."""
    decode = [Reading(n, c, 9.9 + 0.1 * n + pair_ms * n * c) for n in (1, 8, 64) for c in (0, 1000)]
    prefill = [
        Reading(n, c, 10 + 0.1 * n + pair_ms * n * (c + n / 2)) for n, c in ((1, 0), (1024, 0), (1024, 1024))
    ]
    usual = Profile("made up", "", 1, "bfloat16", 16, 4096, 64, 1024, 8192, 2, 3.0, decode, prefill)
    return structs.replace(usual, **changes)


def setup(link_rate=1e18, **changes):
    return Setup(profile(**changes), layers=10, token_bytes=1000, link_rate=link_rate)


def simulate(setup, arrivals, prefillers, decoders):
    return Simulator(setup, arrivals).run(Deployment(prefillers, decoders, setup.profile.step_tokens))


def traffic(seed, count, rate):
    rng, now, arrivals = random.Random(seed), 0.0, []
    for _ in range(count):
        blocks = (rng.randrange(3),) * (seed % 2)
        arrivals.append(Arrival(now, rng.randint(1, 1500), rng.randint(1, 90), blocks))
        now += rng.expovariate(rate)
    return arrivals


def test_step_times_recover_the_device_between_and_beyond_the_readings():
    times = StepTimes(profile(pair_ms=1e-4))
    assert times.step(20, 50_000) == pytest.approx((11.9 + 5) / 1000)
    assert times.step(128, 0) == pytest.approx(22.7 / 1000)
    pairs = 200 * 100 + 300 * 4150
    assert times.step(3, 0, [(0, 200), (4000, 4300)]) == pytest.approx((10.3 + 50 + 1e-4 * pairs) / 1000)


def test_a_lone_request_takes_the_sum_of_its_steps():
    lone = [Arrival(0, 1501, 5)]
    [colocated], [split] = (simulate(setup(), lone, prefillers, 1).latencies for prefillers in (0, 1))
    assert colocated == pytest.approx((0.1731, 0.01, 0.01, 0.2131))
    assert split.ttft == pytest.approx(0.183 + 2 * MESSAGE_SECONDS)


def test_a_link_costs_one_layers_time_until_it_is_slower_than_the_prefill():
    fast, hidden, slow = (
        simulate(setup(rate), [Arrival(0, 1001, 1)], 1, 1).latencies[0].ttft for rate in (1e18, 2e7, 1e6)
    )
    assert hidden - fast == pytest.approx(0.05 / 10)
    assert slow - fast == pytest.approx(1 - 0.11 * 9 / 10)


@pytest.mark.parametrize(("depth", "waited"), [(1, 0.005), (2, 0.015)])
def test_a_prefill_stalls_a_stream_only_when_colocated_and_waits_for_the_pipeline(depth, waited):
    arrivals = [Arrival(0, 1, 100), Arrival(0.105, 1001, 1)]
    stream, prompt = simulate(setup(pipeline_depth=depth), arrivals, 0, 1).latencies
    assert (stream.itl, prompt.ttft) == pytest.approx((0.1102, 0.003 + waited + 0.1102))
    assert simulate(setup(pipeline_depth=depth), arrivals, 1, 1).latencies[0].itl == pytest.approx(0.0101)


@pytest.mark.parametrize("prefillers", [0, 3])
def test_the_router_finds_the_node_that_has_a_prefix(prefillers):
    turns = [Arrival(0, 1025, 1, (0, 1)), Arrival(1, 100, 1), Arrival(2, 1537, 1, (0, 1, 2))]
    for policy, computed in (("cache-aware", 1024 + 99 + 512), ("round-robin", 1024 + 99 + 1536)):
        assert simulate(replace(setup(), policy=policy), turns, prefillers, 3).prefilled_tokens == computed


@pytest.mark.parametrize("seed", range(8))
def test_skipping_steady_steps_changes_nothing_even_when_pages_run_out(seed, monkeypatch):
    cluster = setup(1e7, pages=110 if seed < 4 else 4096), traffic(seed, 60, 12), seed // 2 % 2, 2
    quick = simulate(*cluster)
    monkeypatch.setattr(node, "MOST_STEPS", 1)
    slow = simulate(*cluster)
    assert len(slow.gaps) > len(quick.gaps) and sum(slow.gap_counts) == sum(quick.gap_counts)
    for one, other in zip(quick.latencies, slow.latencies, strict=True):
        assert one == pytest.approx(other) and one.e2el < 100


def test_the_search_finds_the_edge_of_the_slo_and_the_best_of_all_splits():
    arrivals, slo = traffic(0, 150, 1), Latencies(ttft=0.5, itl=0.05)
    search = Search(setup(), arrivals, slo, 0.9, 4)
    best = search.best_split()

    def share(prefillers, rate):
        run = simulate(setup(), sped_up(arrivals, rate / rate_of(arrivals)), prefillers, 4 - prefillers)
        return sum(each.within(slo) for each in run.latencies[30:135]) / 105

    assert share(best.deployment.prefillers, best.rate) >= 0.9
    assert all(share(prefillers, best.rate * PRECISION**2) < 0.9 for prefillers in range(4))


def test_colocated_gets_the_step_size_that_suits_the_slo():
    def step_tokens(**limits):
        search = Search(setup(), traffic(0, 100, 1), Latencies(**limits), 0.9, 2)
        return search.colocated().deployment.step_tokens

    assert (step_tokens(ttft=1, itl=0.05), step_tokens(ttft=0.25)) == (256, 1024)


def test_goodput_is_never_much_above_what_the_prefiller_can_keep_up():
    arrivals = [Arrival(index, 1025, 1) for index in range(100)]
    found = Search(setup(), arrivals, Latencies(ttft=1000), 0.9, 2).best_split()
    assert found.rate == pytest.approx(1 / 0.1124, rel=0.05)


@pytest.fixture
def plan(tmp_path):
    model = write_checkpoint(tmp_path, kind=None)

    def run(flags, **changes):
        content = (
            {"version": 1} | to_builtins(profile(shape=shape_of(Checkpoint(str(model)).config))) | changes
        )
        (tmp_path / "profile.json").write_text(json.dumps(content))
        files = [f"--profile={tmp_path}/profile.json", f"--output={tmp_path}/plan.json"]
        status = main(["plan", str(model), *files, "--random-output-len=20", *flags.split()])
        return None if status else json.loads((tmp_path / "plan.json").read_text())

    return run


@pytest.mark.parametrize(
    ("flags", "choice"),
    [("ttft:500 itl:20", "split"), ("ttft:500 --link-gbps 0.002", "colocated"), ("ttft:1", None)],
)
def test_the_recommendation_follows_the_slo_and_the_link(plan, capsys, flags, choice):
    results = plan(f"--gpus 3 --requests 100 --goodput {flags}")
    assert (results["recommended"], results["simulated"]) == (choice, True)
    assert capsys.readouterr().out.startswith("Simulated")


def test_one_cluster_is_predicted_without_the_requests_that_no_node_would_take(plan):
    flags = "--decoders 2 --prefillers 1 --request-rate 1 --requests 50 --random-range-ratio 0.5"
    results = plan(flags, max_model_len=1044)
    assert 10 < results["too_long"] == 50 - results["requests"] < 40
    assert results["itl_ms"]["p50"] == 10


@pytest.mark.parametrize(
    ("flags", "changes", "complaint"),
    [
        ("--gpus 4", {"version": 2}, "has version 2"),
        ("--gpus 4", {"shape": "another"}, "the profile is of 'another'"),
        ("--gpus 4", {"pages": 0}, "pages is 0"),
        ("--gpus 4", {"decode": []}, "two sizes of step"),
        ("--gpus 4", {"prefill": [{"tokens": 1, "context": 0, "ms": "fast"}]}, "ms is 'fast'"),
        ("--gpus 1", {}, "at least 2"),
        ("--gpus 4 --random-input-len 9000", {}, "longer than the 8,192 tokens"),
        ("--gpus 4 --requests 3", {}, "needs 100 requests"),
        ("--decoders 1", {}, "--request-rate"),
    ],
)
def test_what_cannot_be_planned_is_refused(plan, capsys, flags, changes, complaint):
    assert plan(flags, **changes) is None
    assert complaint in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag",
    ["--data-parallel-size=2", '--speculative-config={"method": "ngram", "num_speculative_tokens": 2}'],
)
def test_a_node_that_the_simulation_cannot_model_is_not_profiled(tmp_path, capsys, flag):
    assert main(["bench", "profile", str(tmp_path), flag, f"--output={tmp_path}/profile.json"]) == 1
    assert "leave out" in capsys.readouterr().err


def test_a_real_nodes_profile_can_be_planned_with(tiny, tmp_path):
    path = tmp_path / "profile.json"
    limits = ["--max-num-seqs=2", "--max-num-batched-tokens=64", "--num-blocks=100"]
    assert main(["bench", "profile", str(tiny()), *limits, f"--output={path}"]) == 0
    measured = Profile.load(path)
    assert (measured.pages, measured.max_num_seqs, measured.kv_dtype) == (100, 2, "float32")
    assert [(each.tokens, each.context) for each in measured.prefill] == [(16, 0), (32, 0), (64, 0), (64, 64)]
    load = ["--request-rate=5", "--requests=9", "--random-input-len=99"]
    assert main(["plan", str(tiny()), f"--profile={path}", "--decoders=1", "--prefillers=1", *load]) == 0
