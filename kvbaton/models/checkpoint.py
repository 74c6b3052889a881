"""Finds a Hugging Face checkpoint by name or folder, and reads everything in it but the weights."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import StartupError
from kvbaton.core.sampling import Admission
from kvbaton.models.config import ModelConfig
from kvbaton.models.registry import find_vision

PICKLE = "pytorch_model.bin"
SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


class Folder:
    def __init__(self, model: str, *, weights: bool = False, kind: str = "", pickled: bool = False) -> None:
        """`weights` says whether to download them too, when `model` is a name on the hub. `kind` is what
        the names of its files begin with. `pickled`: the weights may be in torch's own format."""
        patterns = [f"{kind}model*.safetensors", PICKLE] if pickled else [f"{kind}model*.safetensors"]
        self.folder = _locate(model, patterns if weights else [])
        has_safetensors = any(self.folder.glob("model*.safetensors"))
        self.pickled = pickled and not has_safetensors and (self.folder / PICKLE).is_file()
        if not (self.folder / f"{kind}config.json").is_file():
            raise StartupError(
                f"{self.folder} has no {kind}config.json; pass a Hugging Face checkpoint's folder"
            )

    def read_text(self, name: str) -> str | None:
        path = self.folder / name
        if not path.is_file():
            return None
        try:
            data = path.read_bytes()
            return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        except (OSError, UnicodeError) as error:
            raise StartupError(f"cannot read {path}: {error}") from error

    def read_json(self, name: str) -> dict[str, Any]:
        """The object in a file; empty if there is no such file."""
        text = self.read_text(name)
        try:
            value = {} if text is None else json.loads(text)
        except ValueError as error:
            raise StartupError(f"{self.folder / name} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise StartupError(f"{self.folder / name} must hold a JSON object")
        return value


class Checkpoint(Folder):
    def __init__(self, model: str, *, weights: bool = False) -> None:
        super().__init__(model, weights=weights)
        self.vision = find_vision(self.read_json)
        raw = self.vision.text_config if self.vision else self.read_json("config.json")
        self.config = ModelConfig.parse(raw)

    @classmethod
    def for_node(cls, config: NodeConfig) -> "Checkpoint":
        """Downloads it, if it is a name on the hub."""
        return cls(config.model, weights=config.load_format != "dummy")

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None if there is no `tokenizer.json`. Such a model still serves token ids."""
        text = self.read_text("tokenizer.json")
        if text is None:
            return None
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartupError(f"{self.folder / 'tokenizer.json'} is not a tokenizer: {error}") from error
        # Some files keep these from training, and they would silently change prompts.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @cached_property
    def special_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and the like, as text."""
        named = self.read_json("special_tokens_map.json") | self.read_json("tokenizer_config.json")
        texts = {key: each.get("content") if isinstance(each, dict) else each for key, each in named.items()}
        return {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}

    @cached_property
    def eos_token_ids(self) -> frozenset[int]:
        """The three files that name one often disagree, and models emit any of them."""
        ids: list[Any] = []
        for name in ("config.json", "generation_config.json"):
            value = self.read_json(name).get("eos_token_id")
            ids += value if isinstance(value, list) else [value]
        if self.tokenizer and "eos_token" in self.special_tokens:
            ids.append(self.tokenizer.token_to_id(self.special_tokens["eos_token"]))
        return frozenset(i for i in ids if isinstance(i, int) and 0 <= i < self.config.vocab_size)

    def admission(self, max_model_len: int) -> Admission:
        generation = self.read_json("generation_config.json")
        defaults = {key: generation[key] for key in SAMPLING_DEFAULTS if generation.get(key) is not None}
        for key, value in defaults.items():
            if not isinstance(value, int | float):
                raise StartupError(f"generation_config.json: {key} must be a number, not {value!r}")
        return Admission(self.config.vocab_size, max_model_len, self.eos_token_ids, defaults)


def _locate(model: str, weights: list[str]) -> Path:
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if model.startswith(("/", ".", "~")) or folder.exists():
        raise StartupError(f"{model} is not a folder; pass a checkpoint's folder or its Hugging Face name")
    from huggingface_hub import snapshot_download  # slow to import, and folders do not need it

    patterns = ["*.json", "*.jinja", *weights]
    try:
        return Path(snapshot_download(model, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's client raises many unrelated kinds
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"{model} is no folder, and the model hub did not provide it: {cause}") from error
