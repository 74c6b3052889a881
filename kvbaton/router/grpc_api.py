"""The `kvbaton.v1.Router` service."""

from collections.abc import AsyncIterator

import grpc

from kvbaton.errors import RequestError
from kvbaton.router.fields import parse_object
from kvbaton.router.generation import Delta, Prompt, Query
from kvbaton.router.router import Router
from kvbaton.text.chat import Chat
from kvbaton.wire.v1 import router_pb2, router_pb2_grpc


class RouterService(router_pb2_grpc.RouterServicer):
    def __init__(self, router: Router) -> None:
        self._router = router

    async def Generate(
        self, request: router_pb2.GenerateRequest, context: grpc.aio.ServicerContext
    ) -> AsyncIterator[router_pb2.GenerateResponse]:
        try:
            with await self._router.generate(_query(request)) as generation:
                first = True
                async for deltas in generation:
                    responses = _responses(deltas, logprobs=request.sampling.HasField("logprobs"))
                    if first:
                        first = False
                        responses[0].prompt_logprobs.extend(deltas[0].token.prompt_logprobs)
                        if request.return_prompt_token_ids:
                            responses[0].prompt_token_ids.extend(generation.prompts[0])
                    if generation.finished:
                        responses[-1].usage.prompt_tokens = generation.prompt_tokens
                        responses[-1].usage.completion_tokens = generation.completion_tokens
                    for response in responses:
                        yield response
        except RequestError as error:
            # The message travels as metadata, which clients limit to 8 KiB once it is percent-encoded.
            await context.abort(error.code, str(error).encode()[:2000].decode(errors="ignore"))

    async def DescribeCluster(
        self, request: router_pb2.DescribeClusterRequest, context: grpc.aio.ServicerContext
    ) -> router_pb2.ClusterInfo:
        return router_pb2.ClusterInfo(nodes=await self._router.cluster.describe(), models=self._router.names)


def _query(request: router_pb2.GenerateRequest) -> Query:
    return Query(
        model=request.model,
        prompts=[_prompt(request)],
        sampling=request.sampling,
        stop=list(request.stop),
        include_stop_str_in_output=request.include_stop_str_in_output,
        skip_special_tokens=request.skip_special_tokens or not request.HasField("skip_special_tokens"),
        add_special_tokens=request.add_special_tokens if request.HasField("add_special_tokens") else None,
    )


def _prompt(request: router_pb2.GenerateRequest) -> Prompt:
    match request.WhichOneof("prompt"):
        case "text":
            return request.text
        case "token_ids":
            return list(request.token_ids.ids)
        case "chat":
            chat = request.chat
            return Chat(
                [
                    {"role": turn.role, "content": turn.content} | ({"name": turn.name} if turn.name else {})
                    for turn in chat.messages
                ],
                chat.add_generation_prompt or not chat.HasField("add_generation_prompt"),
                parse_object(chat.template_kwargs_json.encode() or b"{}", "template_kwargs_json"),
            )
    raise RequestError("the request has no prompt; set text, token_ids or chat")


def _responses(deltas: list[Delta], *, logprobs: bool) -> list[router_pb2.GenerateResponse]:
    """One for each sample that has news: a message costs far more than a token."""
    by_sample: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_sample.setdefault(delta.index, []).append(delta)
    return [
        router_pb2.GenerateResponse(
            sample=sample,
            text="".join([delta.text for delta in news]),
            token_ids=[delta.token.token_id for delta in news],
            logprobs=[delta.token.logprobs for delta in news] if logprobs else None,
            finish_reason=news[-1].finish_reason,
        )
        for sample, news in by_sample.items()
    ]
