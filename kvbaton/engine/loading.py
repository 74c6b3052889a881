"""All the weights that one rank holds, the fingerprint of the whole node's, and how both are replaced."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, fields, replace

import torch
import xxhash

from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.core.folders import inside
from kvbaton.engine.staging import Staged, TensorLayout, overwrite
from kvbaton.lora.cache import DeviceLoras
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.linear import linears
from kvbaton.models.loader import read_model
from kvbaton.models.sources import LiveFiles, Source, open_source
from kvbaton.models.transformer import Transformer
from kvbaton.models.vision import Encoder
from kvbaton.models.weights import Weights
from kvbaton.spec_decode.loader import DraftLoader

log = logging.getLogger(__name__)

Shares = dict[str, int]
"""A rank's shares of the fingerprints of the `model`, and of any `draft` and `encoder`."""


@dataclass(frozen=True)
class WeightsId:
    config_digests: list[str]
    """The target's, and then the draft's if it has weights."""
    sums: Shares

    @property
    def fingerprint(self) -> str:
        """What nodes must agree on to exchange KV."""
        return "-".join([*self.config_digests, *(f"{each:016x}" for each in self.sums.values())])

    @property
    def identity(self) -> str:
        """What nodes must agree on to go on with each other's answers. A draft cannot change those."""
        sums = [f"{each:016x}" for part, each in self.sums.items() if part != "draft"]
        return xxhash.xxh3_64_hexdigest("-".join([self.config_digests[0], *sums]).encode())

    def after(self, ranks: list[Shares]) -> "WeightsId":
        """With the parts replaced that all ranks have given their shares of."""
        sums = {part: sum(shares[part] for shares in ranks) % 2**64 for part in ranks[0]}
        return replace(self, sums=self.sums | sums)


@dataclass
class _Parts:
    model: Transformer
    shares: Shares
    draft: Transformer | None = None
    encoder: Encoder | None = None


class RankWeights:
    def __init__(
        self, config: NodeConfig, checkpoint: Checkpoint, collectives: Collectives, device: torch.device
    ) -> None:
        self.collectives = collectives
        self.device = device
        self.dtype = dtype = _choose_dtype(config.dtype, checkpoint.config, device)
        self._config = config
        self._checkpoint = checkpoint
        self._staged: Staged = {}
        self._tokenizer_digest = _digest_tokenizer(checkpoint)
        dummy = config.load_format == "dummy"
        self._draft = None
        if config.speculation and config.speculation.method != "ngram":
            self._draft = DraftLoader(config.speculation, checkpoint, collectives.shard, dummy)
        self.configs = [checkpoint.config, self._draft.config] if self._draft else [checkpoint.config]
        if device.type == "cuda":
            _check_gpu(self.configs, device)
        log.info("loading %s on %s as %s", config.weights_path or config.model, device, dtype)
        try:
            files = self._open_like_served(config.weights_path) if config.weights_path else checkpoint
            source = open_source(files, dtype, device, dummy and not config.weights_path)
            self._parts = parts = self._read(source, self._draft)
            self._layout = TensorLayout(self._replaceable(parts))
            self.loras = None
            if config.uses_lora:
                layers = linears(parts.model.layers)
                self.loras = DeviceLoras(layers, config, checkpoint.config, parts.model.embedding)
        except torch.OutOfMemoryError as error:
            raise StartupError(f"the weights do not fit in the free memory of {device}") from error
        self.encoder = parts.encoder
        self.models = [parts.model, parts.draft] if parts.draft else [parts.model]
        sums = {part: self._sum_over_ranks(share) for part, share in parts.shares.items()}
        self.id = WeightsId([each.digest for each in self.configs], sums)

    def stage(self, path: str) -> Shares:
        """Reads a checkpoint into host memory, for `swap`. It is for any thread, and uses no other rank."""
        self.unstage()
        folder = inside(self._config.weights_folder, path, "--weights-folder")
        draft = self._draft if self._draft and not self._draft.is_separate else None
        parts = self._read(LiveFiles(self._open_like_served(str(folder))), draft)
        staged = self._layout.stage(self._replaceable(parts))
        shares = parts.shares
        del parts  # So that each tensor is freed as soon as it has a pinned copy.
        if self.device.type == "cuda":
            with torch.cuda.device(self.device):
                for name, pieces in staged.items():
                    staged[name] = [each.contiguous().pin_memory() for each in pieces]
        self._staged = staged
        return shares

    def unstage(self) -> None:
        self._staged = {}

    def swap(self) -> None:
        """No step may be in flight. The caller sets `id`, which takes all ranks' shares."""
        assert self._staged
        overwrite(self._replaceable(self._parts), self._staged)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        self.unstage()

    def _read(self, source: Source, draft: DraftLoader | None) -> _Parts:
        checkpoint, collectives, dtype, device = self._checkpoint, self.collectives, self.dtype, self.device
        model, share = read_model(checkpoint, source, collectives, dtype, device)
        parts = _Parts(model, shares={"model": share})
        if draft:
            parts.draft, parts.shares["draft"] = draft.load(model, source, collectives, dtype, device)
        if checkpoint.vision:
            weights = Weights(
                source, collectives.shard, checkpoint.config.quantization, dtype, device, "model."
            )
            parts.encoder = checkpoint.vision.encoder(weights)
            parts.shares["encoder"] = int(weights.fingerprint)
        return parts

    def _replaceable(self, parts: _Parts) -> dict[str, object]:
        """Those that come from the target's checkpoint."""
        draft = None if self._draft and self._draft.is_separate else parts.draft
        return {"model": parts.model, "draft": draft, "encoder": parts.encoder}

    def _open_like_served(self, folder: str) -> Checkpoint:
        """Only its tensors will be used, so all else that they rest on must be as it is served."""
        served = self._checkpoint
        new = Checkpoint.for_node(replace(self._config, model=folder, revision=None, load_format="auto"))
        for name in _differences(served.config, new.config):
            ours, theirs = getattr(served.config, name), getattr(new.config, name)
            raise StartupError(
                f"the config in {folder} has {name} = {theirs!r:.200}, and the served model's {ours!r:.200}; "
                "only weights can be replaced, so start new nodes for it"
            )
        if _digest_tokenizer(new) == self._tokenizer_digest:  # Parsing it holds the GIL, and so all streams.
            return new
        if new.tokenizer and served.tokenizer and new.tokenizer.get_vocab() != served.tokenizer.get_vocab():
            raise StartupError(f"{folder} has another vocabulary than the served model; start new nodes")
        return new

    def _sum_over_ranks(self, share: int) -> int:
        signed = share - (share >> 63 << 64)
        return sum(self.collectives.poll(signed, self.device)) % 2**64


def _digest_tokenizer(checkpoint: Checkpoint) -> int:
    return xxhash.xxh3_128_intdigest((checkpoint.read_text("tokenizer.json") or "").encode())


def _differences(served: ModelConfig, new: ModelConfig) -> Iterable[str]:
    """Trainers often save in float32, and that is cast as it is read."""
    names = (each.name for each in fields(ModelConfig) if each.name != "dtype")
    return (name for name in names if getattr(served, name) != getattr(new, name))


def _check_gpu(models: list[ModelConfig], device: torch.device) -> None:
    has_fp8 = any(each.quantization and each.quantization.kind == "fp8" for each in models)
    if has_fp8 and torch.cuda.get_device_capability(device) < (8, 9):
        raise StartupError("FP8 weights need a GPU of compute capability 8.9; use another checkpoint")


def _choose_dtype(name: str, model: ModelConfig, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = "float32" if device.type == "cpu" else "float16" if model.dtype == "float16" else "bfloat16"
    dtype = getattr(torch, name)
    if device.type == "cuda" and dtype == torch.float32:
        raise StartupError("GPU attention has no float32; use --dtype bfloat16, or --device cpu")
    return dtype
