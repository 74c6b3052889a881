"""What a prompt needs on a node besides pages: their names, its adapter and its images."""

from collections import defaultdict
from concurrent.futures import Future

import msgpack
import numpy as np

from kvbaton.core.config import NodeConfig
from kvbaton.core.prompt_extras import PromptExtras
from kvbaton.engine.engine import Engine
from kvbaton.engine.sample import Sample
from kvbaton.engine.step import S, Step
from kvbaton.lora.cache import LoraCache, LoraWeights
from kvbaton.models.checkpoint import Checkpoint
from kvbaton.multimodal.encoder_cache import EncoderCacheIndex
from kvbaton.multimodal.processor import ImageProcessor, PromptImage, locate
from kvbaton.node.metrics import NodeMetrics
from kvbaton.scheduler.batch import Chunk
from kvbaton.scheduler.prefix import PageHashes


class Prompts:
    def __init__(
        self, config: NodeConfig, checkpoint: Checkpoint, engine: Engine, metrics: NodeMetrics
    ) -> None:
        vision, speculation, sizes = checkpoint.vision, config.speculation, engine.sizes
        self._config, self._vision = config, vision
        self._lookahead = int(bool(speculation and speculation.has_head))
        self._adapters = LoraCache(config, checkpoint.config, engine.dtype, engine.device)
        cut_time = metrics.seconds("image_cut", "Decoding, scaling and tiling one image.")
        self._tiles = metrics.counter("image_tiles", "Tiles that the vision encoder has run on.")
        self._cutter = ImageProcessor(vision, cut_time) if vision else None
        self._catalogues = (
            [EncoderCacheIndex(vision, sizes) for _ in range(sizes.layout.dp)] if vision else []
        )

    def read(self, tokens: list[int], details: PromptExtras) -> tuple[PageHashes | None, list[PromptImage]]:
        """Call it off the node's thread: a long prompt takes milliseconds."""
        pictures = locate(self._vision, details.images, tokens)
        if not self._config.enable_prefix_caching:
            return None, pictures
        size, marks = self._config.block_size, defaultdict[int, bytes](bytes)
        for picture in pictures:
            marks[int(picture.positions[0]) // size] += picture.digest
        root = msgpack.packb([details.cache_salt, details.adapter_digest])
        hashes = PageHashes(size, root, marks, self._lookahead)
        hashes.of_prompt(tokens)
        return hashes, pictures

    def adapter(self, details: PromptExtras) -> Future[LoraWeights] | None:
        digest = details.adapter_digest
        return self._adapters.open(details.adapter_path, digest) if digest else None

    def cut(self, sample: Sample) -> dict[bytes, Future[np.ndarray]]:
        """By digest, the tiles of the images whose KV it lacks."""
        lacking = [each for each in sample.pictures if each.positions[-1] >= sample.launched]
        return {each.digest: self._cutter.cut(each) for each in lacking} if self._cutter else {}

    def show(self, group: int, chunks: list[Chunk[S]], step: Step) -> None:
        if self._catalogues:
            self._catalogues[group].show(chunks, step)
            self._tiles.inc(len(step.tiles))
