"""`kvbaton bench serve`: replays a trace against a running cluster, open loop, and reports the latencies.

Requests leave at the trace's times whether or not earlier ones have finished. Latency counts from when
a request was due, so a client that falls behind cannot flatter the server.
"""

import argparse
import asyncio
import itertools
import json
import math
import os
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import uvloop

from kvbaton.bench.trace import Arrival, read_trace
from kvbaton.cli.flags import API_KEY_VARIABLE
from kvbaton.config import positive
from kvbaton.errors import StartupError

RESULTS_VERSION = 1
TOKEN_IDS = 256
"""Prompts draw from the first ids only, which any vocabulary has. Speed does not depend on them."""
SILENCE_SECONDS = 600
_LATENCIES = {
    "ttft_ms": "time to first token",
    "itl_ms": "inter-token latency",
    "e2e_ms": "whole request",
    "refusal_ms": "refusal with 429",
}
_STATISTICS = ("mean", "p50", "p90", "p99", "max")


@dataclass
class Outcome:
    arrival: Arrival
    token_times: list[float] = field(default_factory=list)
    """Seconds after the request was due."""
    error: str | None = None
    refused_after: float | None = None
    """Seconds until a 429."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the router (default: %(default)s)")
    parser.add_argument("--api-key", metavar="KEY", help=f"the router's (default: ${API_KEY_VARIABLE})")
    parser.add_argument(
        "--trace", type=Path, required=True, help="a CSV with TIMESTAMP, ContextTokens and GeneratedTokens"
    )
    parser.add_argument("--requests", metavar="N", type=positive, help="replay the first N (default: all)")
    parser.add_argument("--speedup", metavar="X", type=_speedup, default=1.0, help="arrive X times as fast")
    parser.add_argument("--seed", type=positive, default=1, help="of the random prompts (default: 1)")
    parser.add_argument("--output", type=Path, help="also write the results to this JSON file")


def run(arguments: argparse.Namespace) -> int:
    arrivals = read_trace(arguments.trace)[: arguments.requests]
    if len(arrivals) < (arguments.requests or 0):
        raise StartupError(f"{arguments.trace} has only {len(arrivals)} requests; lower --requests")
    if arguments.output and (arguments.output.is_dir() or not arguments.output.parent.is_dir()):
        raise StartupError(f"cannot write {arguments.output}; --output must be a file in an existing folder")
    url = arguments.url if "://" in arguments.url else f"http://{arguments.url}"
    url = url.rstrip("/").removesuffix("/v1")
    key = arguments.api_key or next(iter(os.environ.get(API_KEY_VARIABLE, "").split()), None)
    model, outcomes, seconds = uvloop.run(replay(url, key, arrivals, arguments.speedup, arguments.seed))
    results = {
        "version": RESULTS_VERSION,
        "model": model,
        "trace": arguments.trace.name,
        "speedup": arguments.speedup,
        "seed": arguments.seed,
    } | _summarize(outcomes, seconds)
    print(_report(results))
    if arguments.output:
        try:
            arguments.output.write_text(json.dumps(results, indent=2) + "\n")
        except OSError as error:
            raise StartupError(f"cannot write {arguments.output}: {error.strerror}") from error
    return 1 if results["failed"] else 0


async def replay(
    url: str, key: str | None, arrivals: list[Arrival], speedup: float, seed: int
) -> tuple[str, list[Outcome], float]:
    timeout = aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_SECONDS)
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=timeout, headers=headers
    ) as session:
        model = await _served_model(session, url)
        random = np.random.default_rng(seed)
        tasks = []
        start = time.perf_counter()
        for arrival in arrivals:
            body = {
                "model": model,
                "prompt": random.integers(TOKEN_IDS, size=arrival.prompt_tokens).tolist(),
                "max_tokens": arrival.output_tokens,
                "temperature": 0,
                "ignore_eos": True,
                "return_token_ids": True,
                "stream": True,
            }
            data = json.dumps(body).encode()
            due = start + arrival.seconds / speedup
            await asyncio.sleep(max(0, due - time.perf_counter()))
            due = min(due, time.perf_counter())  # The loop's timers can fire a millisecond early.
            tasks.append(asyncio.create_task(_request(session, url, data, arrival, due)))
        outcomes = await asyncio.gather(*tasks)
        return model, outcomes, time.perf_counter() - start


async def _served_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
            return (await response.json())["data"][0]["id"]
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        cure = "fix --api-key" if getattr(error, "status", 0) == 401 else "start `kvbaton serve` or fix --url"
        cause = error.message if isinstance(error, aiohttp.ClientResponseError) else error
        raise StartupError(f"{url} lists no model ({cause}); {cure}") from error


async def _request(
    session: aiohttp.ClientSession, url: str, data: bytes, arrival: Arrival, due: float
) -> Outcome:
    outcome = Outcome(arrival)
    headers = {"Content-Type": "application/json"}
    try:
        async with session.post(f"{url}/v1/completions", data=data, headers=headers) as response:
            if response.status == 429:
                outcome.refused_after = time.perf_counter() - due
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {(await response.text())[:300]}")
            unfinished = b""
            async for received in response.content.iter_any():
                now = time.perf_counter() - due
                *lines, unfinished = (unfinished + received).split(b"\n")
                outcome.token_times += [now] * sum(map(count_tokens, lines))
        if len(outcome.token_times) != arrival.output_tokens:
            outcome.error = f"got {len(outcome.token_times)} tokens instead of {arrival.output_tokens}"
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        outcome.error = str(error) or type(error).__name__
    return outcome


def count_tokens(line: bytes) -> int:
    if not line.startswith(b"data: {"):
        return 0
    event = json.loads(line[6:])
    if "error" in event:
        raise ValueError(f"in mid-stream: {json.dumps(event['error'])[:300]}")
    return sum(len(choice.get("token_ids") or ()) for choice in event.get("choices", ()))


def _summarize(outcomes: list[Outcome], seconds: float) -> dict[str, Any]:
    good = [outcome for outcome in outcomes if outcome.error is None]
    prompt_tokens = sum(outcome.arrival.prompt_tokens for outcome in good)
    output_tokens = sum(len(outcome.token_times) for outcome in good)
    refusals = [outcome.refused_after for outcome in outcomes if outcome.refused_after is not None]
    return {
        "requests": len(outcomes),
        "failed": len(outcomes) - len(good),
        "errors": dict(Counter(outcome.error for outcome in outcomes if outcome.error).most_common()),
        "seconds": seconds,
        "prompt_tokens": prompt_tokens,
        "output_tokens": output_tokens,
        "prompt_tokens_per_second": prompt_tokens / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        "ttft_ms": _statistics([outcome.token_times[0] for outcome in good]),
        "itl_ms": _statistics(
            [b - a for outcome in good for a, b in itertools.pairwise(outcome.token_times)]
        ),
        "e2e_ms": _statistics([outcome.token_times[-1] for outcome in good]),
        "refusal_ms": _statistics(refusals),
    }


def _statistics(seconds: list[float]) -> dict[str, float] | None:
    if not seconds:
        return None
    values = [np.mean(seconds), *np.percentile(seconds, [50, 90, 99, 100])]
    return {name: round(1000 * float(value), 3) for name, value in zip(_STATISTICS, values, strict=True)}


def _report(results: dict[str, Any]) -> str:
    lines = [
        f"{results['requests']} requests in {results['seconds']:.1f} s, {results['failed']} failed",
        f"{results['prompt_tokens']:,} prompt tokens, {results['prompt_tokens_per_second']:,.0f} a second",
        f"{results['output_tokens']:,} output tokens, {results['output_tokens_per_second']:,.0f} a second",
        "",
        f"{'ms':<20}" + "".join(f"{name:>11}" for name in _STATISTICS),
    ]
    for key, title in _LATENCIES.items():
        if results[key]:
            lines.append(f"{title:<20}" + "".join(f"{value:>11.2f}" for value in results[key].values()))
    lines += [f"{count} failed with {error!r}" for error, count in list(results["errors"].items())[:5]]
    return "\n".join(lines)


def _speedup(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
