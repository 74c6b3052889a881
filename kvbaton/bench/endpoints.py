"""The ways to send one request and time its tokens: three dialects of OpenAI's HTTP, and our gRPC."""

import itertools
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import aiohttp
import grpc
import numpy as np

from kvbaton.bench.slo import Latencies
from kvbaton.bench.trace import Arrival
from kvbaton.client import AsyncClient
from kvbaton.core.errors import RequestError, StartupError

BACKENDS = ("vllm", "openai", "openai-chat", "grpc")
SILENCE_SECONDS = 600
_JSON = {"Content-Type": "application/json"}
_TEXT = "time year day way man world life hand part child eye place work week case point"
_WORDS = np.array(_TEXT.split())
"""Each is one token in the common vocabularies."""


@dataclass
class Outcome:
    arrival: Arrival
    token_times: list[float] = field(default_factory=list)
    """Seconds after the request was due. Where an endpoint sends no token ids, of each piece of text."""
    error: str | None = None
    refused_after: float | None = None
    """Seconds until a 429."""
    usage: dict[str, Any] = field(default_factory=dict)
    """As the server counts."""

    @property
    def prompt_tokens(self) -> int:
        return self.usage.get("prompt_tokens") or self.arrival.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        return (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    @property
    def output_tokens(self) -> int:
        return self.usage.get("completion_tokens") or len(self.token_times)

    @property
    def gaps(self) -> list[float]:
        return [after - before for before, after in itertools.pairwise(self.token_times)]

    @property
    def latencies(self) -> Latencies:
        first, last = self.token_times[0], self.token_times[-1]
        return Latencies(first, (last - first) / max(1, self.output_tokens - 1), max([0, *self.gaps]), last)


@dataclass(frozen=True)
class Server:
    url: str
    key: str | None = None
    backend: str = "vllm"
    model: str | None = None
    ignore_eos: bool = False
    """For the `openai` backends. The others always ignore it."""


class Endpoint(Protocol):
    model: str

    def encode(self, prompt: np.ndarray, output_tokens: int) -> Any:
        """Done before the request is due, so that it is not counted as latency."""

    async def send(self, request: Any, outcome: Outcome, due: float) -> None: ...


@asynccontextmanager
async def connect(server: Server) -> AsyncIterator[Endpoint]:
    if server.backend == "grpc":
        scheme, _, address = server.url.rstrip("/").rpartition("://")
        async with AsyncClient(address, api_key=server.key, tls=scheme in ("https", "grpcs")) as client:
            try:
                served = (await client.cluster(timeout=10)).models[0]
            except RequestError as error:
                raise _no_model(address, error, error.code is grpc.StatusCode.UNAUTHENTICATED) from error
            yield _Grpc(client, server.model or served)
        return
    url = (server.url if "://" in server.url else f"http://{server.url}").rstrip("/").removesuffix("/v1")
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_SECONDS),
        headers={"Authorization": f"Bearer {server.key}"} if server.key else {},
    ) as session:
        yield _Http(session, url, server, server.model or await _served_model(session, url))


def read_event(line: bytes) -> dict[str, Any]:
    """One line of a stream of server-sent events. Empty if it holds no JSON object."""
    if not line.startswith((b"data: {", b"data:{")):
        return {}
    event = json.loads(line[5:])
    if event.get("error"):
        raise ValueError(f"in mid-stream: {json.dumps(event['error'])[:300]}")
    return event


class _Http:
    def __init__(self, session: aiohttp.ClientSession, url: str, server: Server, model: str) -> None:
        self.model = model
        self._session = session
        self._backend = server.backend
        self._url = f"{url}/v1/{'chat/' if server.backend == 'openai-chat' else ''}completions"
        self._exact = server.ignore_eos or server.backend == "vllm"

    def encode(self, prompt: np.ndarray, output_tokens: int) -> bytes:
        body: dict[str, Any] = {"model": self.model, "max_tokens": output_tokens, "temperature": 0}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self._exact:
            body["ignore_eos"] = True
        if self._backend == "vllm":
            body |= {"prompt": prompt.tolist(), "return_token_ids": True}
        else:
            text = " ".join(_WORDS[prompt % len(_WORDS)])
            chat = [{"role": "user", "content": text}]
            body |= {"prompt": text} if self._backend == "openai" else {"messages": chat}
        return json.dumps(body).encode()

    async def send(self, request: bytes, outcome: Outcome, due: float) -> None:
        unfinished = b""
        finished = False
        try:
            async with self._session.post(self._url, data=request, headers=_JSON) as response:
                if response.status == 429:
                    outcome.refused_after = time.perf_counter() - due
                if response.status != 200:
                    raise ValueError(f"HTTP {response.status}: {(await response.text())[:300]}")
                async for received in response.content.iter_any():
                    now = time.perf_counter() - due
                    *lines, unfinished = (unfinished + received).split(b"\n")
                    for event in map(read_event, filter(None, lines)):
                        outcome.usage = event.get("usage") or outcome.usage
                        for choice in event.get("choices") or ():
                            finished = finished or bool(choice.get("finish_reason"))
                            # An answer with no text at all is timed by its end.
                            pieces = _pieces(choice) or (finished and not outcome.token_times)
                            outcome.token_times += [now] * pieces
            if not finished:
                outcome.error = "the stream ended without a finish_reason"
            elif self._exact:
                _check_length(outcome)
        except (aiohttp.ClientError, TimeoutError, ValueError, AttributeError, TypeError) as error:
            outcome.error = str(error) or type(error).__name__


class _Grpc:
    def __init__(self, client: AsyncClient, model: str) -> None:
        self.model = model
        self._client = client

    def encode(self, prompt: np.ndarray, output_tokens: int) -> list[int]:
        return prompt.tolist()

    async def send(self, request: list[int], outcome: Outcome, due: float) -> None:
        try:
            async for response in self._client.generate(
                request,
                model=self.model,
                max_tokens=outcome.arrival.output_tokens,
                temperature=0,
                ignore_eos=True,
            ):
                outcome.token_times += [time.perf_counter() - due] * len(response.token_ids)
            _check_length(outcome)
        except RequestError as error:
            if error.code is grpc.StatusCode.RESOURCE_EXHAUSTED:
                outcome.refused_after = time.perf_counter() - due
            outcome.error = f"{error.code.name}: {str(error)[:300]}"


def _pieces(choice: dict[str, Any]) -> int:
    delta = choice.get("delta") or {}
    text = choice.get("text") or any(map(delta.get, ("content", "reasoning_content", "reasoning")))
    return len(choice.get("token_ids") or ()) or bool(text)


def _check_length(outcome: Outcome) -> None:
    if outcome.output_tokens != outcome.arrival.output_tokens:
        outcome.error = f"got {outcome.output_tokens} tokens instead of {outcome.arrival.output_tokens}"


async def _served_model(session: aiohttp.ClientSession, url: str) -> str:
    try:
        async with session.get(f"{url}/v1/models", raise_for_status=True) as response:
            return (await response.json())["data"][0]["id"]
    except aiohttp.ClientResponseError as error:
        raise _no_model(url, error.message, error.status == 401) from error
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError) as error:
        raise _no_model(url, error, False) from error


def _no_model(url: str, cause: object, unauthorized: bool) -> StartupError:
    cure = "fix --api-key" if unauthorized else "start `kvbaton serve` or fix --url"
    return StartupError(f"{url} lists no model ({cause}); {cure}")
