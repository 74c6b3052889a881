"""Prepares what a prompt needs besides its pages: their hashes, its adapter and the places of its images."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

import msgspec

from kvbaton.core.blocks import Block
from kvbaton.core.config import NodeConfig
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.lora.cache import LoraCache, LoraWeights
from kvbaton.models.vision import Vision
from kvbaton.multimodal.processor import locate
from kvbaton.node.node import PromptInputs
from kvbaton.scheduler.prefix import PageHashes


@dataclass
class InputProcessor:
    config: NodeConfig
    vision: Vision | None
    loras: LoraCache
    identity: Callable[[], str] = str
    """Of the weights, which can change."""

    def prepare(
        self, tokens: list[int], extras: PromptExtras
    ) -> tuple[PromptInputs, Future[LoraWeights] | None]:
        """The inputs, and their adapter to come. It takes milliseconds, so call it off the node's thread."""
        images = locate(self.vision, extras.images, tokens)
        page_size, speculation = self.config.block_size, self.config.speculation
        hashes = None
        if self.config.enable_prefix_caching:
            marks = defaultdict[int, bytes](bytes)
            for image in images:
                marks[int(image.positions[0]) // page_size] += image.digest
            root = msgspec.msgpack.encode([self.identity(), extras.cache_salt, extras.lora_digest])
            lookahead = 1 if speculation and speculation.has_head else 0
            hashes = PageHashes(page_size, root, marks, lookahead)
            if extras.cache_scope is not None:
                hashes.block = Block.root(extras.cache_scope)
            hashes.of_prompt(array("i", tokens))  # Converted once, for both kinds of hash.
        lora = (
            self.loras.open(extras.lora_path, extras.lora_digest)
            if extras.lora_digest and not extras.only_held
            else None
        )
        priority = extras.priority if self.config.scheduling_policy == "priority" else 0
        return PromptInputs(extras=extras, hashes=hashes, images=images, priority=priority), lora
