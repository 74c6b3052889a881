"""A node's settings. Each field is also a flag, with vLLM's name where vLLM has one."""

import argparse
import json
import math
import os
import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import Field, dataclass, field, fields
from fractions import Fraction
from functools import cached_property
from typing import Any, Self, TypeVar

import msgspec

from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Shard
from kvbaton.core.speculation import Speculation

T = TypeVar("T")
_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}

API_KEY_VARIABLE = "KVBATON_API_KEY"
NUM_BUFFERS = 2
"""Steps that can be in flight, each with host and device buffers of its own."""
LEAST_FETCH = 64
LOGPROBS_MODES = ("raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits")
CHECKPOINT_FLAGS = (
    *("revision", "download_dir", "hf_overrides", "rope_scaling", "rope_theta", "quantization", "tokenizer"),
    *("tokenizer_revision", "generation_config", "override_generation_config", "logprobs_mode"),
    "language_model_only",
)
"""They decide what the model is and what a request to it means, so routers take them too."""
SWITCH_SECONDS = 0.0002
"""How long a rank's thread may have to wait for the GIL. Python's 5 ms are several decode steps."""


def _flag(default: Any, text: str, *aliases: str, most: int = 0, **options: Any) -> Any:
    """The default says what kind of flag it is, unless `options` do.

    `most` is far beyond any use. A typo above it would end in a failed allocation that names no flag.
    """
    if isinstance(default, bool):
        options["action"] = argparse.BooleanOptionalAction
    elif isinstance(default, int | float):
        options.setdefault("type", positive if isinstance(default, int) else float)
    options["help"] = f"{text} (default: %(default)s)" if default or type(default) is int else text
    return field(default=default, metadata={"aliases": aliases, "most": most, "options": options})


def cluster_secret() -> bytes:
    """Not a flag, because any user of a host can read a command line."""
    return os.fsencode(os.environ.get("KVBATON_CLUSTER_SECRET", "").strip())


def flag_type(convert: Callable[[str], T], wanted: str, fits: Callable[[str], object]) -> Callable[[str], T]:
    """For argparse. A text is refused if it does not fit, or if either function raises a `ValueError`."""

    def read(text: str) -> T:
        with suppress(ValueError):
            if fits(text):
                return convert(text)
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return read


whole = flag_type(int, "0 or a positive integer", str.isdecimal)
positive = flag_type(int, "a positive integer", lambda text: text.isdecimal() and int(text) > 0)
milliseconds = flag_type(float, "a number of milliseconds above 0", lambda text: float(text) > 0)
port = flag_type(
    int, "a port from 0 (any free one) to 65535", lambda text: text.isdecimal() and int(text) <= 65535
)
json_object = flag_type(str, "a JSON object", lambda text: msgspec.json.decode(text, type=dict) is not None)
QUANTIZATIONS = {
    **dict.fromkeys(("fp8", "fp8_per_block"), ("fp8",)),
    **dict.fromkeys(("awq", "auto_awq", "awq_marlin"), ("awq",)),
    **dict.fromkeys(("gptq", "auto_gptq", "gptq_marlin"), ("gptq",)),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    "moe_wna16": ("awq", "gptq"),
    "compressed-tensors": ("compressed-tensors",),
    "modelopt": ("modelopt",),
}
"""vLLM's names, and the formats that each stands for."""
_quantization = flag_type(str, f"one of {', '.join(QUANTIZATIONS)}", QUANTIZATIONS.__contains__)
_theta = flag_type(float, "a number above 0", lambda text: 0 < float(text) < math.inf)


def _tokens(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768."""
    match = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kKmM]?)", text)
    if not match or (count := Fraction(match[1]) * _UNITS[match[2]]) < 1 or count.denominator > 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, or like 32k or 32K, not {text!r}")
    return int(count)


def _length(text: str) -> int | None:
    return None if text in ("auto", "-1") else _tokens(text)


def lora_module(text: str) -> str:
    """A value of --lora-modules, as NAME=PATH. vLLM also takes a JSON object."""
    name, _, path = text.partition("=")
    if text.lstrip().startswith("{"):
        given = json.loads(text)
        name, path = str(given.get("name") or ""), str(given.get("path") or "")
    if not name or not path or "=" in name:
        raise argparse.ArgumentTypeError(f"must be NAME=PATH, not {text!r}")
    return f"{name}={path}"


@dataclass(frozen=True)
class NodeConfig:
    model: str
    secret: bytes = field(default=b"", repr=False)
    host: str = "127.0.0.1"
    """Not among the flags here, because `serve` has its own."""
    revision: str | None = _flag(None, "a branch, tag or commit of a model on the hub; by default main")
    download_dir: str | None = _flag(
        None, "where the hub's files are kept; by default Hugging Face's cache", metavar="FOLDER"
    )
    hf_overrides: str | None = _flag(
        None, "keys that replace those of config.json", type=json_object, metavar="JSON"
    )
    rope_scaling: str | None = _flag(None, "that key of --hf-overrides", type=json_object, metavar="JSON")
    rope_theta: float | None = _flag(None, "that key of --hf-overrides", type=_theta, metavar="N")
    quantization: str | None = _flag(
        None,
        "fp8 quantizes 16-bit weights as they load; any other name must be the checkpoint's format",
        type=_quantization,
        metavar="NAME",
    )
    language_model_only: bool = _flag(False, "serve the text of a Qwen model, and load no vision encoder")
    tokenizer: str | None = _flag(
        None, "a name or folder whose tokenizer and chat template replace the model's", metavar="NAME"
    )
    tokenizer_revision: str | None = _flag(None, "as --revision, for the tokenizer", metavar="REVISION")
    generation_config: str = _flag(
        "auto",
        "where the defaults of sampling come from: auto for the model's, vllm for none, or a folder",
        metavar="FOLDER",
    )
    override_generation_config: str | None = _flag(
        None,
        "defaults that replace those; max_new_tokens caps every answer",
        type=json_object,
        metavar="JSON",
    )
    logprobs_mode: str | None = _flag(
        None, "what a request's logprobs hold; by default raw_logprobs", choices=LOGPROBS_MODES
    )
    device: str = _flag("auto", "auto, cpu, cuda or cuda:N")
    dtype: str = _flag(
        "auto",
        "of weights and activations; auto is float32 on a CPU, and 16 bits on a GPU",
        choices=("auto", "float32", "bfloat16", "float16", "float", "half"),
    )
    kv_cache_dtype: str = _flag(
        "auto", "fp8 halves the pages and the transfer", choices=("auto", "fp8", "fp8_e4m3")
    )
    tensor_parallel_size: int = _flag(1, "ranks that split each DP rank's weights", "-tp", most=1024)
    data_parallel_size: int = _flag(1, "copies of attention, each with its own requests", "-dp", most=1024)
    enable_expert_parallel: bool = _flag(False, "give each rank some experts whole", "-ep")
    enable_symmetric_memory: bool = _flag(False, "do small all-reduces in torch's symmetric memory")
    nnodes: int = _flag(1, "hosts that the node's ranks are spread over")
    node_rank: int = _flag(0, "this host's place among them; 0 is the one that routers talk to", type=int)
    master_addr: str = _flag("127.0.0.1", "the address of host 0")
    master_port: int = _flag(29500, "where host 0 waits for the others", type=port)
    load_format: str = _flag(
        "auto",
        "dummy makes random weights from the config alone; all others read safetensors",
        choices=("auto", "safetensors", "fastsafetensors", "runai_streamer", "dummy"),
    )
    weights_folder: str | None = _flag(
        None, "checkpoints within it can replace the weights at run time", metavar="FOLDER"
    )
    weights_path: str | None = _flag(
        None, "a checkpoint of the same shape, whose tensors are loaded in place of MODEL's", metavar="FOLDER"
    )
    block_size: int = _flag(16, "tokens in a KV page", most=1 << 16)
    num_blocks: int | None = _flag(
        None,
        "pages in the KV pool; by default, what memory allows",
        "--num-gpu-blocks-override",
        type=positive,
    )
    kv_offloading_size: float | None = _flag(
        None,
        "GiB of host memory that keep cached KV for each DP rank, over all of its TP ranks",
        type=flag_type(float, "a number of GiB, such as 64", lambda text: 0 <= float(text) < 1 << 20),
        metavar="GIB",
    )
    gpu_memory_utilization: float = _flag(0.9, "the share of the GPU's memory that a node takes")
    max_model_len: int | None = _flag(
        None,
        "prompt and output together; by default the model's limit, or what the pool holds",
        type=_length,
    )
    max_num_seqs: int = _flag(256, "sequences that a node works on at once")
    max_num_batched_tokens: int | None = _flag(
        None, "tokens in a step; by default 8192 on a GPU and 512 on a CPU", type=_tokens, most=1 << 24
    )
    enable_prefix_caching: bool = _flag(True, "keep the pages of finished requests for later ones")
    speculative_config: str | None = _flag(
        None, 'such as {"method": "ngram", "num_speculative_tokens": 3}', metavar="JSON"
    )
    enable_lora: bool = _flag(False, "make room for adapters; implied by the next two")
    lora_modules: Sequence[str] = _flag(
        (),
        "PEFT adapters, which a request chooses as its model",
        type=lora_module,
        nargs="+",
        metavar="NAME=PATH",
    )
    lora_folder: str | None = _flag(None, "adapters within it can be loaded at run time", metavar="FOLDER")
    max_loras: int = _flag(4, "adapters that are on the device at once", most=1024)
    max_lora_rank: int = _flag(16, "the greatest rank of an adapter", most=4096)
    max_cpu_loras: int = _flag(8, "adapters that are kept ready in host memory")
    enforce_eager: bool = _flag(False, "do not use CUDA graphs")
    pipeline_depth: int = _flag(2, "steps in flight; 1 waits for each step", type=int, choices=(1, 2))
    fabric: str = _flag("auto", "how KV moves", choices=("auto", "local", "tcp", "shm", "verbs", "efa"))
    itl_target: float | None = _flag(
        None,
        "the longest gap between tokens to aim for; inf for none, and by default 8 decode steps",
        type=milliseconds,
        metavar="MS",
    )
    decode_sms: int | None = _flag(
        None,
        "lets the GPU split into lanes: the streams keep this many SMs, and prompts get the rest",
        type=positive,
        metavar="N",
        most=4096,
    )
    scheduling_policy: str = _flag(
        "fcfs", "with priority, requests of a lower priority go first", choices=("fcfs", "priority")
    )
    min_remote_prefill: int | None = _flag(
        None,
        "fixes placement: shorter prompts are prefilled on the decoder, and all others on a prefiller",
        type=int,
        metavar="N",
    )
    transfer_timeout: float = _flag(
        60.0, "seconds that a decoder waits for a prefiller that makes no progress"
    )
    stall_timeout: float = _flag(60.0, "seconds that a step may take before the node is unhealthy")
    verify_kv: bool = _flag(False, "compare a checksum of the KV that arrives with the sender's")
    measure_gpu_idle: bool = _flag(False, "export the GPU's idle time, by its own clock")
    otlp_traces_endpoint: str | None = _flag(
        None, "an OpenTelemetry receiver that gets a trace of each request", metavar="URL"
    )

    def __post_init__(self) -> None:
        for setting in _flags(self):
            if (most := setting.metadata["most"]) and (getattr(self, setting.name) or 0) > most:
                raise StartupError(f"{_spell(setting.name)} can be {most} at most")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError("--gpu-memory-utilization must be above 0 and at most 1")
        if not 0 <= self.node_rank < self.nnodes or self.shard(0).world % self.nnodes:
            raise StartupError("--nnodes must divide the number of ranks, and --node-rank must be below it")
        if (self.min_remote_prefill or 0) < 0:
            raise StartupError("--min-remote-prefill must be 0 or more")
        if not (self.transfer_timeout > 0 and self.stall_timeout > 0):
            raise StartupError("--transfer-timeout and --stall-timeout must be above 0")
        if self.decode_sms and (self.shard(0).world > 1 or self.speculation):
            raise StartupError("--decode-sms is for a node of one rank that does not speculate")
        if speculation := self.speculation:
            speculation.check(self.block_size, self.tensor_parallel_size)

    @property
    def uses_lora(self) -> bool:
        return bool(self.enable_lora or self.lora_modules or self.lora_folder)

    @property
    def least_fetch(self) -> int:
        """A decoder asks no peer for fewer tokens than this."""
        return LEAST_FETCH if self.min_remote_prefill is None else self.min_remote_prefill

    @cached_property
    def speculation(self) -> Speculation | None:
        return Speculation.parse(self.speculative_config) if self.speculative_config else None

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or a checkpoint's folder")
        group = parser.add_argument_group("nodes")
        cls.add_flags(group, [setting.name for setting in _flags(cls)])

    @classmethod
    def add_flags(cls, group: argparse._ActionsContainer, names: Collection[str]) -> None:
        for setting in _flags(cls):
            if setting.name in names:
                spellings = [_spell(setting.name), *setting.metadata["aliases"]]
                group.add_argument(*spellings, default=setting.default, **setting.metadata["options"])

    @classmethod
    def from_arguments(cls, arguments: argparse.Namespace) -> Self:
        """A flag that the command lacks has its default."""
        given = {each.name: getattr(arguments, each.name) for each in _flags(cls) if each.name in arguments}
        return cls(arguments.model, cluster_secret(), getattr(arguments, "host", cls.host), **given)

    def batch_limits(self, on_gpu: bool) -> tuple[int, int]:
        """The tokens in a step, and the sequences that a DP rank works on at once."""
        num_tokens = self.max_num_batched_tokens or (8192 if on_gpu else 512)
        return num_tokens, min(self.max_num_seqs, num_tokens)

    def shard(self, rank: int) -> Shard:
        return Shard(self.tensor_parallel_size, self.data_parallel_size, rank, self.enable_expert_parallel)

    @property
    def local_ranks(self) -> range:
        count = self.shard(0).world // self.nnodes
        return range(self.node_rank * count, (self.node_rank + 1) * count)

    def changed_flags(self) -> dict[str, object]:
        values = {setting: getattr(self, setting.name) for setting in _flags(self)}
        return {_spell(setting.name): value for setting, value in values.items() if value != setting.default}

    def to_argv(self) -> list[str]:
        argv = [self.model]
        for flag, value in self.changed_flags().items():
            if isinstance(value, bool):
                argv.append(flag if value else f"--no-{flag[2:]}")
            else:
                argv += [flag, *map(str, value if isinstance(value, list | tuple) else [value])]
        return argv


def _flags(config: NodeConfig | type[NodeConfig]) -> list[Field[Any]]:
    return [setting for setting in fields(config) if setting.metadata]


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")
