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
from kvbaton.core.speculation import Speculation
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.plan import node
from kvbaton.plan.cluster import Deployment, Setup, Simulator
from kvbaton.plan.drafts import SimulatedDrafts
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
def test_skipping_steady_steps_and_commits_changes_nothing_even_when_pages_run_out(seed, monkeypatch):
    cluster = setup(1e7, pages=110 if seed < 4 else 4096), traffic(seed, 60, 12), seed // 2 % 2, 2
    quick = simulate(*cluster)
    monkeypatch.setattr(node, "MOST_STEPS", 1)
    monkeypatch.setattr(node.SimulatedNode, "_commit_uneventful", lambda *_: [])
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


def placed(arrivals, prefillers, decoders, itl_target, link_rate=1e18, **settings):
    deployment = Deployment(prefillers, decoders, 1024, itl_target, places=True, **settings)
    return Simulator(setup(link_rate, pair_ms=1e-5), arrivals).run(deployment)


def test_steps_keep_to_the_target_and_fill_it():
    run = placed(traffic(0, 120, 6), 0, 1, itl_target=0.04)
    assert 0.9 * 0.04 < max(run.gaps) <= 0.04 and max(each.ttft for each in run.latencies) < 10


def test_a_target_that_no_step_can_meet_starves_no_prompt():
    stream, prompt = placed([Arrival(0, 10, 2000), Arrival(1, 300, 1)], 0, 1, itl_target=0.005).latencies
    assert 1 < prompt.ttft < 1.5 < stream.e2el


def test_a_slow_link_is_learned_and_avoided():
    fast, slow = (placed(traffic(0, 60, 3), 1, 1, 0.05, link_rate) for link_rate in (1e18, 2e5))
    assert fast.placements["prefiller"] > 30 > 10 > slow.placements["prefiller"]


def test_a_head_that_a_busy_prefiller_has_cached_is_fetched_and_the_tail_computed_here():
    head = tuple(range(8))
    turns = [Arrival(0, 4097, 900, head), Arrival(1, 4097, 900, head)]  # They fill the decoder that has it.
    turns += [Arrival(2, 8000, 1, (9,)), Arrival(2.1, 4096 + 3001, 1, head)]
    run = Simulator(setup(max_num_seqs=2), turns).run(Deployment(1, 3, 256, places=True))
    assert run.placements["shared"] == 1
    assert run.prefilled_tokens == 4096 + 7999 + 3000


def test_roles_follow_a_load_that_shifts_and_do_not_flap():
    prompts = [Arrival(index / 7, 3000, 40) for index in range(210)]
    answers = [Arrival(30 + index / 20, 20, 500) for index in range(500)]
    run = placed(prompts + answers, 0, 4, itl_target=0.02, changes_roles=True)
    counts = [count for _, count in run.prefillers]
    peak = counts.index(max(counts))
    assert counts[peak] >= 1 and run.prefillers[peak][0] < 30 and counts[-1] == 0 and len(counts) <= 8


def test_a_node_of_two_dp_ranks_does_the_work_of_two_nodes_in_step():
    both = [Arrival(0, 1001, 50), Arrival(0, 1001, 50)]
    [alone] = simulate(setup(pipeline_depth=1), both[:1], 0, 1).latencies
    first, second = simulate(replace(setup(pipeline_depth=1), dp=2), both, 0, 1).latencies
    assert second.tpot == pytest.approx(alone.tpot) and first.itl == pytest.approx(alone.ttft - 0.003)


@pytest.mark.parametrize(("acceptance", "tokens_a_step"), [(0, 1), (0.5, 1.875), (1, 4)])
def test_drafts_cost_their_time_and_bring_what_is_accepted(acceptance, tokens_a_step):
    speculation = Speculation.parse('{"method": "ngram", "num_speculative_tokens": 3, "adaptive": false}')
    drafting = replace(setup(), drafts=SimulatedDrafts(speculation, acceptance, cost=0.1))
    [stream] = simulate(drafting, [Arrival(0, 1, 2000)], 0, 1).latencies
    assert stream.tpot == pytest.approx((0.0103 + 3 * 0.001) / tokens_a_step, rel=0.05)


def test_a_shipped_profile_is_found_by_the_models_shape(tmp_path, capsys):
    shape = {
        "hidden_size": 4096,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    config = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "intermediate_size": 12288}
    config |= {"vocab_size": 151936, "head_dim": 128, "max_position_embeddings": 40960}
    command = ["plan", str(tmp_path), "--decoders=1", "--request-rate=1", "--requests=3"]
    (tmp_path / "config.json").write_text(json.dumps(config | shape))
    assert main(command) == main([*command, "--profile=qwen3-8b-h200"]) == 0
    assert capsys.readouterr().out.count("NVIDIA H200") == 2
    (tmp_path / "config.json").write_text(json.dumps(config | shape | {"num_hidden_layers": 2}))
    assert main(command) == 1 and "no profile comes with kvbaton" in capsys.readouterr().err


@pytest.fixture
def plan(tmp_path):
    model = write_checkpoint(tmp_path, kind=None)

    def run(flags, **changes):
        content = (
            {"version": 1} | to_builtins(profile(shape=shape_of(Checkpoint(str(model)).config))) | changes
        )
        (tmp_path / "profile.json").write_text(json.dumps(content))
        files = [f"--profile={tmp_path}/profile.json", f"--output={tmp_path}/plan.json"]
        load = [] if "--trace" in flags else ["--random-output-len=20"]
        status = main(["plan", str(model), *files, *load, *flags.split()])
        return None if status else json.loads((tmp_path / "plan.json").read_text())

    return run


@pytest.mark.parametrize(
    ("flags", "choice"),
    [("ttft:500 itl:20", "split"), ("ttft:500 itl:200 --link-gbps 0.002", "colocated"), ("ttft:1", None)],
)
def test_placement_is_recommended_and_keeps_up_with_whichever_end_suits_the_slo_and_the_link(
    plan, capsys, flags, choice
):
    results = plan(f"--gpus 3 --requests 100 --goodput {flags}")
    rates = {name: results[name]["requests_per_second"] for name in ("colocated", "split")}
    assert (max(rates, key=rates.get) if any(rates.values()) else None) == choice
    assert (results["recommended"], results["simulated"]) == (choice and "placed", True)
    assert capsys.readouterr().out.startswith("Simulated")


def test_one_cluster_is_predicted_without_the_requests_that_no_node_would_take(plan):
    flags = "--decoders 2 --prefillers 1 --request-rate 1 --requests 50 --random-range-ratio 0.5"
    results = plan(flags, max_model_len=1044)
    assert 10 < results["too_long"] == 50 - results["requests"] < 40
    assert results["itl_ms"]["p50"] == 10


@pytest.mark.parametrize(
    ("flags", "num_computed"),
    [("", 3), ("--kv-offloading-size 1", 2), ("--kv-offloading-size 1 --host-gbps 0.0001", 3)],
)
def test_an_evicted_prompt_comes_back_from_the_host_if_that_is_sooner(plan, tmp_path, flags, num_computed):
    records = [
        {"timestamp": 2000 * index, "input_length": 1025, "output_length": 1, "hash_ids": blocks}
        for index, blocks in enumerate([[0, 1], [2, 3], [0, 1]])
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    results = plan(f"--decoders 1 --num-blocks 66 --trace {tmp_path}/trace.jsonl {flags}", max_model_len=1040)
    assert results["prefilled_tokens"] == num_computed * 1024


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
