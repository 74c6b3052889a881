"""The HTTP endpoints: OpenAI's, and the router's own."""

import importlib.metadata
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import grpc
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvbaton.core import logs
from kvbaton.core.errors import RequestError
from kvbaton.router.api.access import ApiKeys
from kvbaton.router.api.fields import Fields, parse_object
from kvbaton.router.api.openai_requests import (
    Presentation,
    read_chat_completion,
    read_completion,
    read_detokenize,
    read_tokenize,
)
from kvbaton.router.api.openai_responses import (
    ChatCompletionWriter,
    CompletionWriter,
    ResponseWriter,
    to_json,
)
from kvbaton.router.api.request_id import HEADER, request_id
from kvbaton.router.api.timeline import fetch_timeline
from kvbaton.router.api.uploads import Uploads
from kvbaton.router.generation import Generation, GenerationInput
from kvbaton.router.limits import MAX_REQUEST_BYTES
from kvbaton.router.router import Router

log = logging.getLogger(__name__)

_STATUSES = {
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.FAILED_PRECONDITION: 400,
    grpc.StatusCode.OUT_OF_RANGE: 400,
    grpc.StatusCode.UNIMPLEMENTED: 400,
    grpc.StatusCode.UNAUTHENTICATED: 401,
    grpc.StatusCode.NOT_FOUND: 404,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
    grpc.StatusCode.UNAVAILABLE: 503,
    grpc.StatusCode.DEADLINE_EXCEEDED: 504,
}
_STREAM_HEADERS = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
_OPEN_PATHS = ("/health", "/ping", "/metrics")
"""Probes and scrapers need no key."""
_ID: ContextVar[str] = ContextVar("request_id")
_BODY = "the request's body"
_INTERNAL = RequestError("the router failed on this request; its log has the cause", grpc.StatusCode.INTERNAL)


def application(router: Router, keys: ApiKeys) -> web.Application:
    endpoints = _Endpoints(router)

    @web.middleware
    async def check_key(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in _OPEN_PATHS:
            with router.metrics.counting_refusals():
                keys.check(request.headers.get("Authorization", ""))
        return await handler(request)

    app = web.Application(middlewares=[_openai_errors, check_key] if keys else [_openai_errors])
    app.on_response_prepare.append(_name_response)
    app.add_routes(
        [
            web.post("/v1/completions", endpoints.completions),
            web.post("/v1/chat/completions", endpoints.chat_completions),
            web.post("/tokenize", endpoints.tokenize),
            web.post("/detokenize", endpoints.detokenize),
            web.post("/v1/load_lora_adapter", endpoints.load_adapter),
            web.post("/v1/unload_lora_adapter", endpoints.unload_adapter),
            web.get("/v1/models", endpoints.models),
            web.get("/v1/models/{name:.+}", endpoints.model),
            web.get("/v1/cluster", endpoints.cluster),
            web.get("/v1/timeline/{id:.+}", endpoints.timeline),
            web.get("/health", endpoints.health),
            web.get("/ping", endpoints.health),
            web.get("/version", endpoints.version),
            web.get("/metrics", endpoints.metrics),
        ]
    )
    return app


class _Endpoints:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._started_at = int(time.time())
        self._uploads = Uploads()

    async def completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, CompletionWriter, read_completion)

    async def chat_completions(self, request: web.Request) -> web.StreamResponse:
        return await self._answer(request, ChatCompletionWriter, read_chat_completion)

    async def tokenize(self, request: web.Request) -> web.Response:
        model, prompt, add_special_tokens, spelled = read_tokenize(
            parse_object(await self._uploads.read(request), _BODY)
        )
        self._router.check_model(model)
        [ids] = await self._router.tokenize([prompt], add_special_tokens)
        body = {"count": len(ids), "max_model_len": self._router.max_model_len, "tokens": ids}
        if spelled:
            body["token_strs"] = list(map(self._router.tokenizer.require("text").id_to_token, ids))
        return web.json_response(body)

    async def detokenize(self, request: web.Request) -> web.Response:
        model, ids = read_detokenize(parse_object(await self._uploads.read(request), _BODY))
        self._router.check_model(model)
        return web.json_response({"prompt": await self._router.detokenize(ids)})

    async def load_adapter(self, request: web.Request) -> web.Response:
        fields = Fields(parse_object(await self._uploads.read(request), _BODY))
        name, path = fields.require("lora_name", str), fields.require("lora_path", str)
        replaces = fields.flag("load_inplace")
        fields.finish()
        await self._router.adapters.load(name, path, replaces)
        return web.json_response(self._card(name))

    async def unload_adapter(self, request: web.Request) -> web.Response:
        fields = Fields(parse_object(await self._uploads.read(request), _BODY))
        name = fields.require("lora_name", str)
        fields.finish("lora_int_id")
        self._router.adapters.unload(name)
        return web.json_response({"id": name, "object": "model", "deleted": True})

    async def models(self, _: web.Request) -> web.Response:
        return web.json_response(
            {"object": "list", "data": [self._card(name) for name in self._router.names]}
        )

    async def model(self, request: web.Request) -> web.Response:
        self._router.check_model(name := request.match_info["name"])
        return web.json_response(self._card(name))

    async def cluster(self, _: web.Request) -> web.Response:
        keys = ("role", "address", "pid", "state", "metrics_url", "pages_in_use")
        nodes = [
            dict.fromkeys(keys) | {field.name: value for field, value in status.ListFields()}
            for status in await self._router.cluster.describe()
        ]
        return web.json_response({"nodes": nodes})

    async def timeline(self, request: web.Request) -> web.Response:
        name = request.match_info["id"]
        prefix, _, rest = name.partition("-")
        names = (
            [name, rest] if prefix in (CompletionWriter.ID_PREFIX, ChatCompletionWriter.ID_PREFIX) else [name]
        )
        return web.json_response(await fetch_timeline(self._router.cluster, *names))

    async def version(self, _: web.Request) -> web.Response:
        return web.json_response({"version": importlib.metadata.version("kvbaton")})

    async def health(self, _: web.Request) -> web.Response:
        self._router.cluster.require_ready()
        return web.json_response({"status": "ready"})

    async def metrics(self, _: web.Request) -> web.Response:
        body = generate_latest(self._router.metrics.registry)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    def _card(self, name: str) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": self._started_at, "owned_by": "kvbaton"}
        if name in self._router.adapters.by_name:
            card["parent"] = self._router.names[0]
        return card | {"max_model_len": self._router.max_model_len}

    async def _answer(
        self,
        request: web.Request,
        form: type[ResponseWriter],
        read: Callable[[dict[str, Any]], tuple[GenerationInput, Presentation]],
    ) -> web.StreamResponse:
        def hang_up() -> None:
            if request.transport:
                request.transport.abort()  # Closing would wait for the client to read what is buffered.

        router = self._router
        with router.metrics.counting_refusals():
            router.admit()
            body = await self._uploads.read(request)
            router.admit()  # Others may have come in while it arrived.
            inputs, shown = read(parsed := parse_object(body, _BODY))
            if "request_id" in parsed and HEADER not in request.headers:
                _ID.set(request_id(parsed["request_id"]))
            generation = await router.generate(replace(inputs, request_id=_ID.get()), hang_up)
        with generation:
            reply = form(generation, shown, inputs.model or self._router.names[0])
            if shown.stream:
                return await _stream(request, generation, reply)
            deltas = [delta async for waiting in generation for delta in waiting]
            response = web.Response(body=reply.whole(deltas), content_type="application/json")
            # Sent here, where a drain waits for it and a client that does not read is dropped.
            with suppress(ConnectionError):
                await response.prepare(request)
                await response.write_eof()
            return response


async def _stream(request: web.Request, generation: Generation, reply: ResponseWriter) -> web.StreamResponse:
    # The headers wait for the first token, so that a decoder's refusal still gets its own status.
    first = reply.events(await anext(generation))
    response = web.StreamResponse(headers=_STREAM_HEADERS)
    try:
        await response.prepare(request)
        await response.write(first)
        async for deltas in generation:
            await response.write(reply.events(deltas))
    except ConnectionError:
        pass  # The client has left.
    except Exception as error:
        if not isinstance(error, RequestError):
            log.exception("a stream failed", extra=logs.about(_ID.get()))
        _, body = _describe(error if isinstance(error, RequestError) else _INTERNAL)
        await response.write(f"data: {body}\n\ndata: [DONE]\n\n".encode())
    return response


async def _name_response(_: web.Request, response: web.StreamResponse) -> None:
    response.headers[HEADER] = _ID.get("")


@web.middleware
async def _openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    _ID.set(request_id(request.headers.get(HEADER)))
    headers = {}
    try:
        return await handler(request)
    except RequestError as error:
        status, body = _describe(error)
        if request.method == "POST":
            logs.requests.info("answered with an error", extra=logs.about(_ID.get(), status=error.code.name))
    except RecursionError:  # JSON that could just be parsed may still be too deep to write out again.
        status, body = _describe(RequestError(f"{_BODY} is nested too deeply"))
    except web.HTTPRequestEntityTooLarge:
        status, body = (
            413,
            _error_body(413, f"the request's body is over the limit of {MAX_REQUEST_BYTES} bytes"),
        )
    except web.HTTPException as error:
        status = error.status
        body = _error_body(status, f"{request.method} {request.path!r:.200}: {error.reason.lower()}")
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
    except Exception:
        log.exception("a request failed", extra=logs.about(_ID.get()))
        status, body = _describe(_INTERNAL)
    if status in (429, 503):
        headers["Retry-After"] = "1"
    elif status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return web.Response(status=status, text=body, content_type="application/json", headers=headers)


def _describe(error: RequestError) -> tuple[int, str]:
    status = _STATUSES.get(error.code, 500)
    return status, _error_body(status, str(error))


def _error_body(status: int, message: str) -> str:
    kind = (
        "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
    )
    return to_json({"error": {"message": message, "type": kind, "param": None, "code": status}})
