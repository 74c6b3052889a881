"""Finds and loads the model that drafts for a target."""

import logging

import torch

from kvbaton.core.errors import StartupError
from kvbaton.core.shard import Shard
from kvbaton.core.speculation import Speculation
from kvbaton.models.checkpoint import Checkpoint, Folder
from kvbaton.models.collectives import Collectives
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_keys import READ, unread_keys, unread_transformer_keys
from kvbaton.models.registry import find_family, language_config
from kvbaton.models.sources import Source, open_source
from kvbaton.models.transformer import Transformer
from kvbaton.models.weights import Weights, find_root
from kvbaton.spec_decode.heads import EagleHead, NextTokenHead

log = logging.getLogger(__name__)


class DraftLoader:
    def __init__(self, speculation: Speculation, target: Checkpoint, shard: Shard, dummy: bool) -> None:
        self._method = speculation.method
        self._dummy = dummy
        self.is_separate = own = speculation.has_own_model
        """If not, its tensors are among the target's."""
        self._folder: Folder = target
        if own:
            cache = target.download_dir
            self._folder = Folder(speculation.model, revision=speculation.revision, download_dir=cache)
        self._raw = language_config(self._folder.read_json("config.json"))
        try:
            self.config = self._parse(target.config, shard)
            if own:
                self.config = self._folder.with_quantization(self.config)
            self.config.check_split(shard)
        except StartupError as error:
            raise StartupError(f"--speculative-config: {error}") from error
        if own and not shard.rank:
            for key in self._unread_keys():
                log.warning("the draft's config.json has %.100r, which kvbaton does not act on", key)
        if own and not dummy:
            self._folder.fetch_weights(pickled=self._method == "eagle3")

    def load(
        self,
        target: Transformer,
        target_source: Source,
        collectives: Collectives,
        dtype: torch.dtype,
        device: torch.device,
    ) -> tuple[Transformer, int]:
        """As `load_model`."""
        config = self.config
        source = open_source(self._folder, dtype, device, self._dummy) if self.is_separate else target_source
        weights = Weights(source, collectives.shard, config.quantization, dtype, device, find_root(source))
        model: Transformer
        if self._method == "mtp":
            model = NextTokenHead(config, weights, collectives, target)
        elif self._method == "eagle3":
            model = EagleHead(self._raw, config, weights, collectives, target)
        else:
            model = Transformer(config, weights, collectives)
        return model, int(weights.fingerprint)

    def _unread_keys(self) -> list[str]:
        family = find_family(self.config.family)
        if self._method == "draft_model":
            return unread_transformer_keys(self._raw, family)
        if layer := self._raw.get("transformer_layer_config"):
            return unread_keys(self._raw, EagleHead.KEYS | READ) + unread_transformer_keys(layer, family)
        return unread_transformer_keys(self._raw, family, EagleHead.KEYS)

    def _parse(self, target: ModelConfig, shard: Shard) -> ModelConfig:
        if self._method != "draft_model":
            return (NextTokenHead if self._method == "mtp" else EagleHead).parse(self._raw, target)
        config = ModelConfig.parse(self._raw)
        if config.vocab_size != target.vocab_size:
            raise StartupError(
                f"the draft has a vocabulary of {config.vocab_size}, and the target {target.vocab_size}"
            )
        if config.delta_net:
            raise StartupError("a draft model cannot have recurrent state; use the method mtp or ngram")
        if config.moe and shard.dp > 1:
            raise StartupError("a draft model with experts cannot run under data parallelism")
        return config
