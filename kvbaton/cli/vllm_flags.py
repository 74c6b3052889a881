"""The flags of `vllm serve` that kvbaton lacks: those that it can do without, and those that it refuses."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Lacking:
    nargs: Literal[0, 1, "+"]
    reason: str = ""
    """Why it is refused. Without one, it changes no answer and is passed over."""
    is_harmless: Callable[[str], bool] = lambda _: False
    """Whether this value asks for nothing that the reason is about."""


def _needless(nargs: Literal[0, 1, "+"], names: str) -> dict[str, Lacking]:
    return dict.fromkeys(names.split(), Lacking(nargs))


def _refused(nargs: Literal[0, 1, "+"], names: str, reason: str, *harmless: str) -> dict[str, Lacking]:
    return dict.fromkeys(names.split(), Lacking(nargs, reason, harmless.__contains__))


def _json_where(fits: Callable[[dict[str, object]], bool]) -> Callable[[str], bool]:
    def is_harmless(text: str) -> bool:
        with suppress(ValueError, RecursionError):
            return isinstance(given := json.loads(text), dict) and fits(given)
        return False

    return is_harmless


_HOSTS = (
    "a node spans hosts with --nnodes, --node-rank and --master-addr; "
    "run `kvbaton decoder` with those on each host, and `kvbaton router` before it"
)
_ONLY_TP = "ranks are split only by --tensor-parallel-size and --data-parallel-size; use those"
_NO_PLUGINS = "kvbaton runs no plugins"
_BACKEND_KEYS = {"backend", "disable_fallback", "disable_any_whitespace"}

LACKING = (
    # Kernels, compilation and graphs.
    _needless(
        0, "disable-custom-all-reduce disable-cascade-attn enable-flashinfer-autotune cudagraph-metrics"
    )
    | _needless(1, "compilation-config optimization-level performance-mode kernel-config attention-config")
    | _needless(1, "attention-backend moe-backend linear-backend all2all-backend guided-decoding-backend")
    | _needless(1, "max-cudagraph-capture-size max-seq-len-to-capture model-impl")
    | _needless("+", "cudagraph-capture-sizes cuda-graph-sizes")
    # Scheduling, and balancing of experts.
    | _needless(0, "enable-dbo enable-eplb enable-ep-weight-filter disable-nccl-for-dp-synchronization")
    | _needless(0, "disable-hybrid-kv-cache-manager disable-sliding-window use-v2-block-manager")
    | _needless(1, "dbo-decode-token-threshold dbo-prefill-token-threshold eplb-config num-redundant-experts")
    | _needless(1, "expert-placement-strategy num-scheduler-steps preemption-mode stream-interval")
    | _needless(1, "max-num-partial-prefills max-long-partial-prefills long-prefill-token-threshold")
    # Caches.
    | _needless(1, "swap-space kv-offloading-backend prefix-caching-hash-algo")
    | _needless(1, "kv-events-config mm-processor-cache-gb mm-processor-cache-type")
    | _needless(0, "disable-mm-preprocessor-cache skip-mm-profiling disable-chunked-mm-input")
    # Processes and loading.
    | _needless(0, "disable-frontend-multiprocessing numa-bind fully-sharded-loras use-tqdm-on-load")
    | _needless(1, "distributed-executor-backend data-parallel-backend data-parallel-rpc-port")
    | _needless(1, "api-server-count distributed-timeout-seconds max-parallel-loading-workers code-revision")
    | _needless(1, "model-loader-extra-config safetensors-load-strategy mm-encoder-tp-mode")
    | _needless("+", "ignore-patterns")
    # Logs, and what is always so. A request that needs more than there is gets a 400.
    | _needless(0, "enable-reasoning enable-tokenizer-info-endpoint exclude-tools-when-tool-choice-none")
    | _needless(0, "disable-fastapi-docs enable-server-load-tracking enable-log-outputs log-error-stack")
    | _needless(0, "enable-mfu-metrics kv-cache-metrics aggregate-engine-logging")
    | _needless(1, "uvicorn-log-level max-log-len disable-access-log-for-endpoints collect-detailed-traces")
    | _needless(1, "profiler-config max-logprobs allowed-local-media-path")
    # Only a router draws seeds, and only nodes read weights.
    | _needless(1, "seed weights-folder")
    | _refused(1, "pipeline-parallel-size", _ONLY_TP, "1")
    | _refused(1, "decode-context-parallel-size prefill-context-parallel-size", _ONLY_TP, "1")
    | _refused(0, "headless data-parallel-hybrid-lb data-parallel-external-lb", _HOSTS)
    | _refused(1, "data-parallel-size-local data-parallel-start-rank data-parallel-rank", _HOSTS)
    | _refused(1, "data-parallel-address", _HOSTS, "127.0.0.1", "localhost")
    | _refused(0, "enable-elastic-ep", "a node keeps its ranks; add and remove whole nodes")
    | _refused(1, "cpu-offload-gb", "the weights must fit on the GPUs; split them with -tp", "0")
    | _refused(1, "kv-cache-memory-bytes", "size the pool with --gpu-memory-utilization or --num-blocks")
    | _refused(0, "calculate-kv-scales", "the scales of FP8 KV are not computed at run time")
    | _refused(0, "enable-sleep-mode", "a node never gives up its memory; /pause only stops its work")
    | _refused(1, "task runner", "kvbaton only generates text", "auto", "generate")
    | _refused(1, "convert pooler-config", "kvbaton only generates text", "auto", "none")
    | _refused(0, "enable-prompt-embeds enable-mm-embeds", "a prompt cannot hold embeddings")
    | _refused(1, "tokenizer-mode", "only a tokenizer.json can be read", "auto", "hf", "slow")
    | _refused(1, "config-format", "only Hugging Face's config.json can be read", "auto", "hf")
    | _refused(1, "hf-config-path", "change the model's config with --hf-overrides")
    | _refused(1, "hf-token", "any user of a host can read a command line; set HF_TOKEN")
    | _refused(0, "skip-tokenizer-init", "the tokenizer is always read; requests can still send token ids")
    | _refused(1, "lora-dtype", "adapters have the model's dtype", "auto")
    | _refused(1, "chat-template-content-format", "a template gets its text as one string", "auto", "string")
    | _refused(1, "response-role", "answers have the role assistant", "assistant")
    | _refused(1, "reasoning-config", "reasoning is what stands between <think> and </think>")
    | _refused(0, "return-tokens-as-token-ids", "set return_tokens_as_token_ids in each request")
    | _refused(0, "enable-force-include-usage", "set stream_options.include_usage in each request")
    | _refused(1, "ssl-ca-certs ssl-cert-reqs", "clients' certificates are not checked; use a proxy", "0")
    | _refused(1, "uds", "kvbaton listens only on TCP; use --host and --port")
    | _refused(1, "middleware tool-parser-plugin reasoning-parser-plugin tool-server", _NO_PLUGINS)
    | _refused(1, "worker-cls worker-extension-cls scheduler-cls", _NO_PLUGINS, "auto")
    | _refused("+", "logits-processors", _NO_PLUGINS)
    | {
        "kv-transfer-config": Lacking(
            1,
            "KV moves only between kvbaton's own nodes; run `kvbaton prefiller` for a kv_producer, "
            "`kvbaton decoder` for a kv_consumer and `kvbaton router` for their proxy, without this flag",
            _json_where(lambda given: given.get("kv_role", "kv_both") == "kv_both"),
        ),
        "structured-outputs-config": Lacking(
            1,
            "use --reasoning-parser, and set disable_additional_properties in each request",
            _json_where(lambda given: all(key in _BACKEND_KEYS for key in given if given[key])),
        ),
    }
)
SPELLINGS = {
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-dcp": "--decode-context-parallel-size",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dpl": "--data-parallel-size-local",
    "-dpp": "--data-parallel-rpc-port",
    "-dpr": "--data-parallel-start-rank",
    "-n": "--nnodes",
    "-O": "--compilation-config",
    "-pcp": "--prefill-context-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-q": "--quantization",
    "-r": "--node-rank",
    "-sc": "--speculative-config",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--shutdown-timeout": "--drain-timeout",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--speculative-model": "--speculative-config.model",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens",
}
"""Other names that vLLM has, or has had."""


def find_lacking(name: str) -> Lacking | None:
    """A switch that is turned off asks for nothing."""
    switch = LACKING.get(name.removeprefix("no-"))
    if name.startswith("no-") and switch and switch.nargs == 0:
        return Lacking(0)
    return LACKING.get(name)
