"""OpenAI's and vLLM's request bodies, read into a `GenerationInput`. A parameter is honoured or refused."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

from kvbaton.core.errors import RequestError
from kvbaton.core.sampling import MAX_LOGPROBS
from kvbaton.multimodal.spatial import SCHEMAS
from kvbaton.router.api.fields import Fields, expect, integer, number
from kvbaton.router.api.openai_chats import read_chat
from kvbaton.router.generation import GenerationInput, PromptType
from kvbaton.wire.v1 import generation_pb2

COMPLETION_MAX_TOKENS = 16
"""OpenAI's default for /v1/completions."""
HARMLESS = (
    "guided_decoding_backend",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)
"""Parameters that say nothing about the answer."""
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "bad_words": ([],),
    "best_of": (1,),
    "continue_final_message": (False,),
    "documents": ([],),
    "early_stopping": (False,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "length_penalty": (1,),
    "logits_processors": ([],),
    "mm_processor_kwargs": ({},),
    "modalities": (["text"],),
    "spaces_between_special_tokens": (True,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
}
"""Parameters that we lack, with the values at which they ask for nothing. Clients often send those."""


@dataclass(frozen=True)
class Presentation:
    """What the response shows, beyond the text."""

    stream: bool
    include_usage: bool
    continuous_usage: bool
    include_reasoning: bool
    return_token_ids: bool
    return_tokens_as_token_ids: bool
    logprobs: int | None
    prompt_logprobs: int | None
    echo: bool
    prompt_only: bool
    """`max_tokens` was 0. A decoder scores a prompt on its way to a first token, which is then dropped."""


def read_completion(body: dict[str, Any]) -> tuple[GenerationInput, Presentation]:
    fields = Fields(body)
    prompts = _prompts(fields.require("prompt", str, list))
    # As in vLLM, a null asks for all the room that there is.
    max_tokens = fields.integer("max_tokens") if "max_tokens" in body else COMPLETION_MAX_TOKENS
    return _read(
        fields, prompts, max_tokens, fields.integer("logprobs", 0, MAX_LOGPROBS), fields.flag("echo")
    )


def read_chat_completion(body: dict[str, Any]) -> tuple[GenerationInput, Presentation]:
    fields = Fields(body)
    chat, choice = read_chat(fields)
    older, newer = fields.integer("max_tokens", 1), fields.integer("max_completion_tokens", 1)
    wanted, alternatives = fields.flag("logprobs"), fields.integer("top_logprobs", 0, MAX_LOGPROBS) or 0
    if alternatives and not wanted:
        raise RequestError("top_logprobs needs logprobs; set logprobs to true")
    inputs, shown = _read(fields, [chat], newer or older, alternatives if wanted else None, echo=False)
    return replace(inputs, tool_choice=choice), shown


def read_tokenize(body: dict[str, Any]) -> tuple[str, PromptType, bool | None, bool]:
    """The model, the prompt, whether to add special tokens, and whether to spell the tokens."""
    fields = Fields(body)
    prompt = read_chat(fields)[0] if "messages" in fields else fields.require("prompt", str)
    model, add_special_tokens = fields.take("model", str, default=""), fields.take("add_special_tokens", bool)
    spelled = fields.flag("return_token_strs")
    fields.finish(neutral=NEUTRAL)
    return model, prompt, add_special_tokens, spelled


def read_detokenize(body: dict[str, Any]) -> tuple[str, list[int]]:
    fields = Fields(body)
    model, ids = fields.take("model", str, default=""), fields.require("tokens", list)
    fields.finish()
    if set(map(type, ids)) - {int}:
        raise RequestError("tokens must be a list of integer token ids")
    return model, ids


def _read(
    fields: Fields, prompts: list[PromptType], max_tokens: int | None, logprobs: int | None, echo: bool
) -> tuple[GenerationInput, Presentation]:
    stream_options = fields.nested("stream_options")
    presentation = Presentation(
        stream=fields.flag("stream"),
        include_usage=(include_usage := stream_options.flag("include_usage")),
        continuous_usage=stream_options.flag("continuous_usage_stats") and include_usage,
        include_reasoning=fields.flag("include_reasoning", True),
        return_token_ids=fields.flag("return_token_ids"),
        return_tokens_as_token_ids=fields.flag("return_tokens_as_token_ids"),
        logprobs=logprobs,
        prompt_logprobs=fields.integer("prompt_logprobs", 0, MAX_LOGPROBS),
        echo=echo,
        prompt_only=echo and max_tokens == 0,
    )
    stream_options.finish("include_obfuscation")
    scored = [
        count for count in (presentation.prompt_logprobs, logprobs if echo else None) if count is not None
    ]
    sampling = _sampling(
        fields, 1 if presentation.prompt_only else max_tokens, logprobs, max(scored, default=None)
    )
    stop = fields.take("stop", str, list) or []
    inputs = GenerationInput(
        model=fields.take("model", str, default=""),
        prompts=prompts,
        sampling=sampling,
        stop=[stop] if isinstance(stop, str) else [expect(text, "each of stop", str) for text in stop],
        include_stop_str_in_output=fields.flag("include_stop_str_in_output"),
        skip_special_tokens=fields.flag("skip_special_tokens", True),
        add_special_tokens=fields.take("add_special_tokens", bool),
        truncate_prompt_tokens=fields.integer("truncate_prompt_tokens", -1),
    )
    fields.finish(*HARMLESS, neutral=NEUTRAL | {"best_of": (inputs.n,)})
    return inputs, presentation


def _prompts(value: str | list[Any]) -> list[PromptType]:
    batch = value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]
    for prompt in batch:
        if isinstance(expect(prompt, "each prompt", str, list), list) and set(map(type, prompt)) - {int}:
            raise RequestError("prompt must be a string, a list of integer token ids, or a list of either")
    return batch


def _sampling(
    fields: Fields, max_tokens: int | None, logprobs: int | None, prompt_logprobs: int | None
) -> generation_pb2.Sampling:
    """Checks only that each value fits its field. `Admission.check` knows the real limits."""
    given = "allowed_token_ids" in fields
    if not (allowed := _token_ids(fields, "allowed_token_ids")) and given:
        raise RequestError("allowed_token_ids is empty; list at least one, or leave it out")
    return generation_pb2.Sampling(
        max_tokens=max_tokens,
        min_tokens=fields.integer("min_tokens"),
        n=fields.integer("n", 1),
        temperature=fields.number("temperature"),
        top_k=fields.integer("top_k", -1),
        top_p=fields.number("top_p"),
        min_p=fields.number("min_p"),
        seed=fields.integer("seed", -(2**63), 2**63 - 1),
        presence_penalty=fields.number("presence_penalty"),
        frequency_penalty=fields.number("frequency_penalty"),
        repetition_penalty=fields.number("repetition_penalty"),
        logit_bias=_logit_bias(fields.take("logit_bias", dict, default={})),
        stop_token_ids=_token_ids(fields, "stop_token_ids"),
        allowed_token_ids=allowed,
        ignore_eos=fields.flag("ignore_eos"),
        logprobs=logprobs,
        prompt_logprobs=prompt_logprobs,
        constraint=_constraint(fields),
        cache_salt=fields.take("cache_salt", str),
    )


def _token_ids(fields: Fields, key: str) -> list[int]:
    return [integer(token_id, f"each of {key}") for token_id in fields.take(key, list, default=[])]


def _logit_bias(biases: dict[str, Any]) -> dict[int, float]:
    for key in biases:
        if not re.fullmatch("[0-9]{1,9}", key):
            raise RequestError(f"the keys of logit_bias must be token ids, not {key!r:.40}")
    return {int(key): number(bias, "a logit_bias value") for key, bias in biases.items()}


def _constraint(fields: Fields) -> generation_pb2.Constraint | None:
    asked = _response_format(fields.nested("response_format")) if "response_format" in fields else []
    structured = fields.nested("structured_outputs")
    asked += _forms(structured, "") + _forms(fields, "guided_")  # The second is how vLLM used to ask.
    if structured.flag("json_object"):
        asked.append({"json_object": True})
    if "spatial" in structured:
        if (shape := structured.take("spatial", str)) not in SCHEMAS:
            raise RequestError(
                f"structured_outputs.spatial must be one of {', '.join(SCHEMAS)}, not {shape!r:.40}"
            )
        asked.append({"json_schema": json.dumps(SCHEMAS[shape])})
    # There is no fallback to disable, and JSON never has free whitespace.
    structured.finish(
        "disable_fallback", "disable_any_whitespace", neutral={"disable_additional_properties": (False,)}
    )
    if len(asked) > 1:
        raise RequestError("the request asks for more than one form of structured output; give one")
    return generation_pb2.Constraint(**asked[0]) if asked else None


def _forms(fields: Fields, prefix: str) -> list[dict[str, Any]]:
    asked: list[dict[str, Any]] = []
    if (schema := fields.take(f"{prefix}json", dict, str)) is not None:
        asked.append({"json_schema": schema if isinstance(schema, str) else json.dumps(schema)})
    for kind in ("regex", "grammar"):
        if (text := fields.take(prefix + kind, str)) is not None:
            asked.append({kind: text})
    if (listed := fields.take(f"{prefix}choice", list)) is not None:
        options = [expect(option, "each choice", str) for option in listed]
        asked.append({"choice": generation_pb2.Choices(options=options)})
    return asked


def _response_format(fields: Fields) -> list[dict[str, Any]]:
    asked: list[dict[str, Any]] = []
    match fields.require("type", str):
        case "json_object":
            asked.append({"json_object": True})
        case "json_schema":
            described = fields.nested("json_schema")
            asked.append({"json_schema": json.dumps(described.require("schema", dict))})
            described.finish("name", "description", "strict")
        case kind if kind != "text":
            raise RequestError(
                f"response_format.type must be text, json_object or json_schema, not {kind!r:.40}"
            )
    fields.finish()
    return asked
