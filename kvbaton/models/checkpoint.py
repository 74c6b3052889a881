"""Finds a Hugging Face checkpoint by name or folder, and reads everything in it but the weights."""

import json
import logging
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from kvbaton.core.config import NodeConfig
from kvbaton.core.errors import RequestError, StartupError
from kvbaton.core.sampling import NEUTRAL, PENALTIES, Admission
from kvbaton.models.config import ModelConfig
from kvbaton.models.config_keys import unread_generation_keys, unread_transformer_keys
from kvbaton.models.overrides import Overrides, key_names, override_config
from kvbaton.models.quant.registry import find_quantization
from kvbaton.models.registry import find_family, find_vision, language_config
from kvbaton.wire.v1 import generation_pb2

PICKLE = "pytorch_model.bin"
SAMPLING_DEFAULTS = tuple(NEUTRAL)
CHOSEN_DEFAULTS = (*SAMPLING_DEFAULTS, *PENALTIES, "max_new_tokens")
"""The last three count only where the operator has chosen them."""
GENERATION = "generation_config.json"
TOKENIZER_FILES = ("tokenizer", "special_tokens_map", "chat_template.jinja", "additional_chat_templates/")
"""What their names begin with."""
log = logging.getLogger(__name__)


class Folder:
    def __init__(
        self,
        model: str,
        *,
        weights: bool = False,
        kind: str = "",
        revision: str | None = None,
        download_dir: str | None = None,
        needs: str = "",
    ) -> None:
        """`weights` says whether to download them too, when `model` is a name on the hub. `kind` is what
        the names of its files begin with. `needs` is a file that it must have, if that is not its config."""
        self.download_dir = download_dir
        self._model = model
        self._kind = kind
        self.pickled = False
        self.commit: str | None = None
        """On the hub. Every file comes from this one."""
        self.folder = Path(model).expanduser()
        if not self.folder.is_dir():
            if model.startswith(("/", ".", "~")) or self.folder.exists():
                raise StartupError(
                    f"{model} is not a folder; pass a checkpoint's folder or its Hugging Face name"
                )
            self.folder = self._download(revision, ["*.json", "*.jinja"])
            self.commit = self.folder.name
        elif revision not in (None, self.folder.name):
            log.warning("%s is a folder, so the revision %r has no effect", model, revision)
        needs = needs or f"{kind}config.json"
        if not (self.folder / needs).is_file():
            raise StartupError(f"{self.folder} has no {needs}; pass a Hugging Face checkpoint's folder")
        if weights:
            self.fetch_weights()

    def fetch_weights(self, pickled: bool = False) -> None:
        """`pickled`: they may be in torch's own format."""
        if self.commit:
            self._download(self.commit, [f"{self._kind}model*.safetensors", *[PICKLE] * pickled])
        has_safetensors = any(self.folder.glob("model*.safetensors"))
        self.pickled = pickled and not has_safetensors and (self.folder / PICKLE).is_file()

    def with_quantization(self, config: ModelConfig, flag: str | None = None) -> ModelConfig:
        """As its other files and `--quantization` say."""
        return replace(config, quantization=find_quantization(config.quantization, self.read_json, flag))

    def path_of(self, name: str) -> Path:
        return self.folder / name

    def read_text(self, name: str) -> str | None:
        path = self.path_of(name)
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
            raise StartupError(f"{self.path_of(name)} is not valid JSON: {error}") from error
        if not isinstance(value, dict):
            raise StartupError(f"{self.path_of(name)} must hold a JSON object")
        return value

    def _download(self, revision: str | None, patterns: list[str]) -> Path:
        from huggingface_hub import constants, snapshot_download  # slow to import, and folders do not need it

        exports = ["*/*.json", "*/*.safetensors"]  # Of the subfolders' files, only chat templates are read.
        try:
            found = snapshot_download(
                self._model,
                revision=revision,
                cache_dir=self.download_dir,
                allow_patterns=patterns,
                ignore_patterns=exports,
                local_files_only=constants.HF_HUB_OFFLINE,  # Or some releases ask for a commit's files.
            )
        except Exception as error:  # the hub's client raises many unrelated kinds
            cause = str(error).strip().partition("\n")[0]
            what = f"its revision {revision!r}" if revision else "it"
            raise StartupError(
                f"{self._model} is no folder, and the model hub did not provide {what}: {cause}"
            ) from error
        return Path(found)


class Checkpoint(Folder):
    def __init__(
        self,
        model: str,
        *,
        weights: bool = False,
        revision: str | None = None,
        overrides: Overrides | None = None,
    ) -> None:
        """What its config rules out is refused before any weights are downloaded."""
        self._overrides = overrides = overrides or Overrides()
        super().__init__(model, revision=revision, download_dir=overrides.download_dir)
        self._tokenizer_source = self._generation_source = None
        if overrides.tokenizer_revision or overrides.tokenizer not in (None, model):
            self._tokenizer_source = Folder(
                overrides.tokenizer or model,
                revision=overrides.tokenizer_revision,
                download_dir=self.download_dir,
                needs="tokenizer.json",
            )
        if (source := overrides.generation_config) not in ("auto", "vllm"):
            self._generation_source = Folder(source, download_dir=self.download_dir, needs=GENERATION)
        try:
            self.vision = find_vision(self.read_json)
            raw = self.vision.text_config if self.vision else language_config(self.read_json("config.json"))
            self.config = self.with_quantization(ModelConfig.parse(raw), overrides.quantization)
            self.unread_keys = unread_transformer_keys(raw, find_family(self.config.family))
        except (StartupError, AttributeError, LookupError, TypeError, ValueError) as error:
            cause = str(error)
            if not isinstance(error, StartupError):
                cause = f"{self.path_of('config.json')} has a value of the wrong kind ({error})"
            if overrides.config:
                cause = f"with --hf-overrides {json.dumps(overrides.config):.300}: {cause}"
            raise StartupError(cause) from error
        self.unread_keys += self.vision.unread_keys if self.vision else []
        self._refuse_unread_overrides()
        if weights:
            self.fetch_weights()

    @classmethod
    def of(cls, config: NodeConfig) -> "Checkpoint":
        """As the flags say, and without its weights."""
        return cls(config.model, revision=config.revision, overrides=Overrides.of(config))

    @classmethod
    def for_node(cls, config: NodeConfig) -> "Checkpoint":
        """Downloads it, if it is a name on the hub."""
        checkpoint = cls.of(config)
        checkpoint.config.check_split(config.shard(0))
        if config.load_format != "dummy":
            checkpoint.fetch_weights()
        return checkpoint

    def pin(self, config: NodeConfig) -> NodeConfig:
        """For other processes of this host, so that they get the same files even if the hub's change."""
        commit = self.commit or (config.revision if config.revision == self.folder.name else None)
        config = replace(config, model=str(self.folder.absolute()), revision=commit)
        if not (source := self._tokenizer_source):  # It may have the name that the model had.
            config = replace(config, tokenizer=None)
        elif source.commit:
            config = replace(config, tokenizer=source._model, tokenizer_revision=source.commit)
        draft = config.speculation
        if not (draft and draft.has_own_model):
            return config
        if commit := Folder(draft.model, revision=draft.revision, download_dir=self.download_dir).commit:
            given = json.loads(str(config.speculative_config))
            config = replace(config, speculative_config=json.dumps(given | {"revision": commit}))
        return config

    def path_of(self, name: str) -> Path:
        if self._tokenizer_source and name.startswith(TOKENIZER_FILES):
            return self._tokenizer_source.path_of(name)
        if self._generation_source and name == GENERATION:
            return self._generation_source.path_of(name)
        return super().path_of(name)

    def read_json(self, name: str) -> dict[str, Any]:
        """With the overrides."""
        raw = super().read_json(name)
        if name == "config.json":
            return override_config(raw, self._overrides.config)
        return raw | self._overrides.generation if name == GENERATION else raw

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        """None if there is no `tokenizer.json`. Such a model still serves token ids."""
        text = self.read_text("tokenizer.json")
        if text is None:
            return None
        try:
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartupError(f"{self.path_of('tokenizer.json')} is not a tokenizer: {error}") from error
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
        raw = self.read_json("config.json")
        for source in (raw, language_config(raw), self.read_json(GENERATION)):
            value = source.get("eos_token_id")
            ids += value if isinstance(value, list) else [value]
        if self.tokenizer and "eos_token" in self.special_tokens:
            ids.append(self.tokenizer.token_to_id(self.special_tokens["eos_token"]))
        return frozenset(i for i in ids if isinstance(i, int) and 0 <= i < self.config.vocab_size)

    @property
    def unread_generation_keys(self) -> list[str]:
        if self._overrides.generation_config == "vllm":
            return []
        return unread_generation_keys(self.read_json(GENERATION), [*SAMPLING_DEFAULTS, *self._defaults])

    def admission(self, max_model_len: int) -> Admission:
        overrides = self._overrides
        defaults = dict(self._defaults)
        cap = defaults.pop("max_new_tokens", None)
        if cap is not None and not (cap >= 1 and cap % 1 == 0):
            raise StartupError(f"the generation config: max_new_tokens must be a positive integer, not {cap}")
        return Admission(
            self.config.vocab_size,
            max_model_len,
            self.eos_token_ids,
            defaults,
            has_chosen_defaults=overrides.generation_config != "auto" or bool(overrides.generation),
            max_new_tokens=None if cap is None else int(cap),
            logprobs_mode=overrides.logprobs_mode,
        )

    @cached_property
    def _defaults(self) -> dict[str, float]:
        overrides = self._overrides
        generation = (
            overrides.generation if overrides.generation_config == "vllm" else self.read_json(GENERATION)
        )
        defaults = {}
        for key in CHOSEN_DEFAULTS:
            is_read = key in SAMPLING_DEFAULTS or self._generation_source or key in overrides.generation
            if is_read and (value := generation.get(key)) is not None:
                if not isinstance(value, int | float):
                    raise StartupError(f"the generation config: {key} must be a number, not {value!r}")
                defaults[key] = value
        return defaults

    def _refuse_unread_overrides(self) -> None:
        """A file's unknown key gets a warning, but whoever types one expects it to act."""
        overrides = self._overrides
        typed = key_names(override_config({}, overrides.config))
        for flag, keys in (
            ("--hf-overrides", [key for key in self.unread_keys if key.rpartition(".")[2] in typed]),
            ("--override-generation-config", unread_generation_keys(overrides.generation, CHOSEN_DEFAULTS)),
        ):
            if keys:
                raise StartupError(
                    f"{flag} sets {keys!r:.300}, which kvbaton does not act on; leave that out"
                )
        if overrides.generation or self._generation_source:
            admission, wire = self.admission(2), generation_pb2.Sampling()
            try:
                admission.fill_in(wire)
                admission.check([0], wire)
            except (RequestError, ValueError) as error:
                raise StartupError(f"the generation config: {error}") from error
