"""`kvbaton plan`: how to divide GPUs between prefill and decode, or what a given cluster would do."""

import argparse
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs
from rich.console import Console

from kv_messenger.layout import ELEMENT_BYTES
from kvbaton.bench.files import check_writable, write_json
from kvbaton.bench.profile_file import Profile, shape_of
from kvbaton.bench.results import latency_table, statistics
from kvbaton.bench.slo import Latencies, add_slo_argument, describe_slo, read_slo
from kvbaton.bench.trace import Arrival
from kvbaton.bench.workload import above_zero, add_workload_arguments, rate_of, read_workload
from kvbaton.core.config import LEAST_FETCH, NodeConfig, positive, whole
from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Shard
from kvbaton.core.speculation import Speculation
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.config import ModelConfig
from kvbaton.plan.cluster import Deployment, Setup, Simulator
from kvbaton.plan.drafts import SimulatedDrafts
from kvbaton.plan.search import MIN_REQUESTS, PRECISION, Goodput, Search
from kvbaton.router.routing.policy import POLICIES

RESULTS_VERSION = 1
SEARCH_NODES, SEARCH_REQUESTS = 10, 2000
"""A larger cluster is searched as this many nodes, and scaled."""
MAX_NODES = 10_000
SHIPPED = {path.stem: path for path in sorted((Path(__file__).parent / "profiles").glob("*.json"))}
DEFAULT_SLO = Latencies(ttft=2.0, tpot=0.05)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face name or a folder; no weights are read")
    NodeConfig.add_flags(parser, ["revision"])
    text = f"a file from `kvbaton bench profile`, or one of {', '.join(SHIPPED)} (default: one that fits)"
    add("--profile", type=Path, help=text)
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument("--gpus", metavar="N", type=positive, help="find the best use of N GPUs")
    size.add_argument("--decoders", metavar="N", type=positive, help="simulate this one cluster instead")
    add("--prefillers", metavar="N", type=whole, help="with --decoders (default: 0)")
    for flag, kind, default, text in (
        ("--link-gbps", above_zero, 400, "Gbit/s between nodes, for each GPU"),
        ("--host-gbps", above_zero, 400, "Gbit/s between host memory and each GPU"),
        ("--attainment", above_zero, 0.9, "the share of requests that must meet the SLO"),
        ("--draft-acceptance", float, 0.7, "the chance that a draft is right, if those before it were"),
        ("--draft-cost", float, 0.06, "the time to make a draft, as a share of a lone stream's step"),
    ):
        add(flag, metavar="N", type=kind, default=default, help=f"{text} (default: {default})")
    NodeConfig.add_flags(
        parser, ["itl_target", "data_parallel_size", "speculative_config", "kv_offloading_size"]
    )
    add("--min-remote-prefill", metavar="N", type=whole, help="as the decoders' flag")
    add("--roles", choices=("fixed", "auto"), default="fixed", help="with --decoders: as the router's flag")
    add("--num-blocks", metavar="N", type=positive, help="a node's pages (default: profiled)")
    add("--max-num-batched-tokens", metavar="N", type=positive, help="(default: profiled)")
    add("--policy", choices=POLICIES, default=POLICIES[0], help="as the router's flag")
    add_slo_argument(parser)
    add_workload_arguments(parser, f"{SEARCH_REQUESTS}; with --decoders, a whole trace")
    add("--output", type=Path, help="also write the results as JSON")


def run(arguments: argparse.Namespace) -> int:
    check_writable(arguments.output)
    if arguments.attainment > 1:
        raise StartupError("--attainment is a share, such as 0.9")
    if arguments.gpus and arguments.prefillers is not None:
        raise StartupError("--gpus chooses the prefillers; to name them, give --decoders instead")
    model = Checkpoint(arguments.model, revision=arguments.revision).config
    profile = find_profile(arguments.profile, model)
    step_tokens = arguments.max_num_batched_tokens or profile.step_tokens
    profile = structs.replace(profile, pages=arguments.num_blocks or profile.pages, step_tokens=step_tokens)
    setup = make_setup(model, profile, arguments.link_gbps * arguments.data_parallel_size)
    setup = replace(
        setup,
        host_tokens=int((arguments.kv_offloading_size or 0) * 2**30) // setup.token_bytes,
        host_rate=arguments.host_gbps * 1e9 / 8 * profile.gpus,
        policy=arguments.policy,
        min_remote=arguments.min_remote_prefill,
        dp=arguments.data_parallel_size,
        drafts=_read_drafts(arguments, profile),
    )
    arrivals, settings, note = _read_load(arguments, profile)
    slo = read_slo(arguments) or DEFAULT_SLO
    results, lines = (_recommend if arguments.gpus else _predict)(arguments, setup, arrivals, slo)
    print(f"Simulated, from a profile of {profile.gpus} x {profile.device!r} and {note}.", *lines, sep="\n")
    if arguments.output:
        head = {"version": RESULTS_VERSION, "simulated": True, "device": profile.device, **settings}
        write_json(arguments.output, head | {"requests": len(arrivals), "slo_ms": slo.milliseconds} | results)
    return 0


def make_setup(model: ModelConfig, profile: Profile, link_gbps: float) -> Setup:
    if shape_of(model) != profile.shape:
        raise StartupError(f"the profile is of {profile.shape!r}, and this model is {shape_of(model)!r}")
    if profile.kv_dtype not in ELEMENT_BYTES:
        raise StartupError(f"the profile's kv_dtype must be one of {', '.join(ELEMENT_BYTES)}")
    full, *others = model.page_layouts(Shard(profile.gpus, 1, 0, True), 1, profile.kv_dtype)
    token = full if full.layers else others[0]  # A window's or a state's bytes do not grow with the prompt.
    return Setup(profile, model.layers, token.bytes * profile.gpus, link_gbps * 1e9 / 8 * profile.gpus)


def find_profile(given: Path | None, model: ModelConfig) -> Profile:
    if given:
        return Profile.load(given if given.exists() else SHIPPED.get(str(given), given))
    for profile in map(Profile.load, SHIPPED.values()):
        if profile.shape == shape_of(model):
            return profile
    raise StartupError(
        f"no profile comes with kvbaton for {shape_of(model)!r}; make one with `kvbaton bench profile`, "
        "and name it with --profile"
    )


def _read_drafts(arguments: argparse.Namespace, profile: Profile) -> SimulatedDrafts | None:
    if not (0 <= arguments.draft_acceptance <= 1 and 0 <= arguments.draft_cost < math.inf):
        raise StartupError("--draft-acceptance must be from 0 to 1, and --draft-cost 0 or more")
    if not arguments.speculative_config:
        return None
    speculation = Speculation.parse(arguments.speculative_config)
    speculation.check(profile.page_size, profile.gpus)
    return SimulatedDrafts(speculation, arguments.draft_acceptance, arguments.draft_cost)


def _read_load(arguments: argparse.Namespace, profile: Profile) -> tuple[list[Arrival], dict[str, Any], str]:
    if not (arguments.trace or arguments.request_rate):
        if not arguments.gpus:
            raise StartupError("give a --trace, or a --request-rate for synthetic load")
        arguments = argparse.Namespace(**vars(arguments) | {"request_rate": 1.0})  # The search scales it.
    every, settings = read_workload(arguments, SEARCH_REQUESTS)
    if arguments.gpus and not arguments.requests:
        every = every[:SEARCH_REQUESTS]
    limit = min(profile.max_model_len, profile.held_tokens)
    arrivals = [each for each in every if each.prompt_tokens + each.output_tokens <= limit]
    if not arrivals:
        raise StartupError(f"every request is longer than the {limit:,} tokens that a node takes")
    note = f"{len(arrivals):,} requests"
    if refused := len(every) - len(arrivals):
        note += f" (without {refused:,} that are longer than a node's {limit:,} tokens)"
    return arrivals, settings | {"too_long": refused}, note


def _predict(
    arguments: argparse.Namespace, setup: Setup, arrivals: list[Arrival], slo: Latencies
) -> tuple[dict[str, Any], list[str]]:
    prefillers, decoders = arguments.prefillers or 0, arguments.decoders
    if prefillers + decoders > MAX_NODES:
        raise StartupError(f"at most {MAX_NODES:,} nodes can be simulated; --gpus scales to any number")
    deployment = Deployment(
        prefillers,
        decoders,
        setup.profile.step_tokens,
        itl_target=arguments.itl_target and arguments.itl_target / 1000,
        places=setup.min_remote is None,
        changes_roles=arguments.roles == "auto",
    )
    run = Simulator(setup, arrivals).run(deployment)
    share = sum(each.within(slo) for each in run.latencies) / len(arrivals)
    results = {
        "prefillers": prefillers,
        "decoders": decoders,
        "seconds": run.seconds,
        "prefilled_tokens": run.prefilled_tokens,
        "placements": dict(run.placements),
        "role_changes": len(run.prefillers),
        "share_within_slo": share,
        "ttft_ms": statistics([each.ttft for each in run.latencies]),
        "tpot_ms": statistics([each.tpot for each in run.latencies if each.tpot]),
        "itl_ms": statistics(run.gaps, run.gap_counts),
        "e2e_ms": statistics([each.e2el for each in run.latencies]),
    }
    return results, [
        f"{prefillers} prefillers and {decoders} decoders answer them in {run.seconds:,.1f} s, "
        f"{share:.1%} within {describe_slo(slo.milliseconds)}.",
        "",
        *latency_table(results),
    ]


def _recommend(
    arguments: argparse.Namespace, setup: Setup, arrivals: list[Arrival], slo: Latencies
) -> tuple[dict[str, Any], list[str]]:
    each = setup.profile.gpus * setup.dp
    if (nodes := arguments.gpus // each) < 2:
        raise StartupError(f"a split needs two nodes, so --gpus must be at least {2 * each}")
    if len(arrivals) < MIN_REQUESTS or rate_of(arrivals) == math.inf:
        raise StartupError(f"a search needs {MIN_REQUESTS} requests that do not all arrive at once")
    cell = min(nodes, SEARCH_NODES)
    with Console(stderr=True).status("") as status:

        def trying(deployment: Deployment, rate: float) -> None:
            status.update(
                f"trying {deployment.prefillers}:{deployment.decoders} at {rate:.3g} requests a second"
            )

        search = Search(setup, arrivals, slo, arguments.attainment, cell, trying)
        best = {"colocated": search.colocated(), "split": search.best_split(), "placed": search.placed()}
    best = {name: found.scaled(nodes) for name, found in best.items()}
    table = {
        name: {key: getattr(found.deployment, key) for key in ("prefillers", "decoders", "step_tokens")}
        | {"requests_per_second": found.rate, "per_gpu": found.rate / nodes / each}
        for name, found in best.items()
    }
    row = "{:<10}{:>11}{:>10}{:>15}{:>12}{:>14}".format
    lines = [
        f"Goodput is the highest rate at which {arguments.attainment * 100:g}% are within "
        f"{describe_slo(slo.milliseconds)}.",
        *([f"{cell} nodes were simulated, and scaled to {nodes:,}."] if cell < nodes else []),
        "",
        row("", "prefillers", "decoders", "tokens a step", "requests/s", "for each GPU"),
        *(row(name, *(f"{round(x, 2):,g}" for x in cells.values())) for name, cells in table.items()),
        "",
    ]
    # Within the search's precision, the one that needs least tuning wins.
    highest = max(found.rate for found in best.values())
    in_order = ("placed", "colocated", "split")
    choice = next((name for name in in_order if 0 < best[name].rate >= highest / PRECISION), None)
    lines.append(
        _advise(choice, best)
        if choice
        else "No rate meets the SLO. Relax it, or profile a node of more GPUs."
    )
    if choice and (wanted := arguments.request_rate):
        needed = max(1 + (choice == "split"), math.ceil(wanted / table[choice]["per_gpu"] / each)) * each
        lines.append(f"In that proportion, {wanted:g} requests a second take about {needed:,} GPUs.")
    return {"recommended": choice} | table, lines


def _advise(choice: str, best: dict[str, Goodput]) -> str:
    deployment = best[choice].deployment
    flags = f"--prefillers {deployment.prefillers} --decoders {deployment.decoders}"
    if choice == "placed":
        flags += " --roles auto"
        flags += f" --itl-target {1000 * deployment.itl_target:g}" if deployment.itl_target else ""
    elif choice == "split":
        flags += f" --itl-target inf --min-remote-prefill {LEAST_FETCH}"
    else:
        flags += f" --itl-target inf --max-num-batched-tokens {deployment.step_tokens}"
    other = max((name for name in best if name != choice), key=lambda name: best[name].rate)
    if not best[other].rate:
        return f"Run with {flags}: nothing else meets the SLO at any rate."
    return f"Run with {flags}: {best[choice].rate / best[other].rate:.2f}x the goodput of {other}."
