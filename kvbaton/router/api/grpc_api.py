"""The `kvbaton.v1.Router` service."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection
from functools import partial
from typing import Any, cast

import grpc
from google.protobuf.message import DecodeError

from kvbaton.core.errors import RequestError
from kvbaton.core.node_auth import HEALTH_METHODS
from kvbaton.router.api import grpc_chats
from kvbaton.router.api.access import ApiKeys
from kvbaton.router.generation import ID_HEADER, Delta, Generation, by_sequence, request_id
from kvbaton.router.inputs import GenerationInput, PreparedInput, PromptType
from kvbaton.router.metrics import RouterMetrics
from kvbaton.router.preparer import Preparer
from kvbaton.router.router import Router
from kvbaton.router.traces import traced
from kvbaton.wire.v1 import router_pb2

ROWS = 2048
"""Of prompt logprobs, encoded at a time."""
SERVICE = router_pb2.DESCRIPTOR.services_by_name["Router"].full_name


class KeyCheck(grpc.aio.ServerInterceptor):
    """Guards all but health checks. A call without a key is refused before its message is read."""

    def __init__(self, keys: ApiKeys, metrics: RouterMetrics) -> None:
        self._keys = keys
        self._metrics = metrics

    async def intercept_service(
        self, continuation: Callable[..., Any], details: grpc.HandlerCallDetails
    ) -> Any:
        try:
            if not details.method.startswith(HEALTH_METHODS):
                metadata = dict(details.invocation_metadata or ())
                with self._metrics.counting_refusals():
                    self._keys.check(cast(str, metadata.get("authorization", "")))
        except RequestError as error:
            refusal = error  # Python unbinds `error` when this block ends.

            async def refuse(_: object, context: grpc.aio.ServicerContext) -> None:
                await context.abort(refusal.code, str(refusal))

            return grpc.stream_stream_rpc_method_handler(refuse)
        return await continuation(details)


def service(router: Router) -> grpc.GenericRpcHandler:
    """Messages arrive as bytes: a refused one is never parsed, and a corrupt one gets a clear error."""
    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Generate": grpc.unary_stream_rpc_method_handler(partial(_generate, router)),
        "DescribeCluster": grpc.unary_unary_rpc_method_handler(
            partial(_describe_cluster, router), response_serializer=router_pb2.ClusterInfo.SerializeToString
        ),
    }
    return grpc.method_handlers_generic_handler(SERVICE, methods)


async def _generate(
    router: Router, message: bytes, context: grpc.aio.ServicerContext
) -> AsyncIterator[bytes]:
    task = asyncio.current_task()
    assert task
    metadata = dict(context.invocation_metadata() or ())
    name = request_id(metadata.get(ID_HEADER.lower()))
    context.set_trailing_metadata(((ID_HEADER.lower(), name),))
    try:
        with router.metrics.counting_refusals(), traced(metadata):
            router.admit()
            arrived_at = time.monotonic()
            wants_prompt, is_parsed, inputs = await router.prepare(_prepare, message)
            inputs.request_id = name
            generation = await router.generate(inputs, arrived_at, task.cancel)
        with generation:
            about_prompt = None
            messages = grpc_chats.MessageParts(inputs) if is_parsed else None
            async for deltas in generation:
                responses = _responses(deltas, messages, logprobs=inputs.samplings[0].logprobs is not None)
                if about_prompt is None:
                    about_prompt = await _about_prompt(generation, wants_prompt)
                if generation.finished:
                    responses[-1].usage.prompt_tokens = generation.prompt_tokens
                    responses[-1].usage.completion_tokens = generation.completion_tokens
                    responses[-1].usage.cached_tokens = generation.cached_tokens
                    responses[-1].system_fingerprint = generation.weights or ""
                for response in responses:
                    yield response.SerializeToString() + about_prompt
                    about_prompt = b""
    except RequestError as error:
        router.bodies.add(len(message))  # Unlike an HTTP body, it is here even if the call is not admitted.
        # The message travels as metadata, which clients limit to 8 KiB once it is percent-encoded.
        await context.abort(error.code, str(error).encode()[:2000].decode(errors="ignore"))


async def _describe_cluster(
    router: Router, message: bytes, context: grpc.aio.ServicerContext
) -> router_pb2.ClusterInfo:
    return router_pb2.ClusterInfo(nodes=await router.cluster.describe(), models=router.names)


def _prepare(preparer: Preparer, message: bytes) -> tuple[bool, bool, PreparedInput]:
    """Also whether the client wants the prompt's token ids, and whether it wants the answer taken apart."""
    try:
        request = router_pb2.GenerateRequest.FromString(message)
    except DecodeError:
        raise RequestError("the message is not a GenerateRequest; build it from router.proto") from None
    inputs = preparer.prepare(_inputs(request, preparer.ignored_fields))
    return request.return_prompt_token_ids, grpc_chats.is_parsed(request.chat), inputs


async def _about_prompt(generation: Generation, with_ids: bool) -> bytes:
    """Fields of the first response. They are encoded in pieces, which a client reads as one message."""
    pieces = []
    if with_ids:
        pieces.append(router_pb2.GenerateResponse(prompt_token_ids=generation.prompts[0]).SerializeToString())
    for part in generation.prompt_logprobs[0].values():
        for start in range(0, len(part), ROWS):
            pieces.append(
                router_pb2.GenerateResponse(prompt_logprobs=part[start : start + ROWS]).SerializeToString()
            )
            await asyncio.sleep(0)
    return b"".join(pieces)


def _inputs(request: router_pb2.GenerateRequest, ignored: Collection[str]) -> GenerationInput:
    return GenerationInput(
        model=request.model,
        prompts=[_prompt(request, ignored)],
        sampling=request.sampling,
        stop=list(request.stop),
        include_stop_str_in_output=request.include_stop_str_in_output,
        skip_special_tokens=request.skip_special_tokens or not request.HasField("skip_special_tokens"),
        add_special_tokens=request.add_special_tokens if request.HasField("add_special_tokens") else None,
    )


def _prompt(request: router_pb2.GenerateRequest, ignored: Collection[str]) -> PromptType:
    match request.WhichOneof("prompt"):
        case "text":
            return request.text
        case "token_ids":
            return list(request.token_ids.ids)
        case "chat":
            return grpc_chats.conversation(request.chat, ignored)
    raise RequestError("the request has no prompt; set text, token_ids or chat")


def _responses(
    deltas: list[Delta], messages: grpc_chats.MessageParts | None, *, logprobs: bool
) -> list[router_pb2.GenerateResponse]:
    """One for each sequence that has news: a message costs far more than a token."""
    responses = []
    for index, news in by_sequence(deltas).items():
        text = "".join([delta.text for delta in news])
        response = router_pb2.GenerateResponse(
            sample=index,
            text=text,
            token_ids=[delta.token.token_id for delta in news],
            logprobs=[delta.token.logprobs for delta in news] if logprobs else None,
            finish_reason=news[-1].finish_reason,
            message=messages.add(text, news[-1]) if messages else None,
        )
        responses.append(response)
    return responses
