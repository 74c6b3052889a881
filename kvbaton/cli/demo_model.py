"""The demo's model: a small real one from the hub, or else a tiny one that is made on the spot."""

import contextlib
import json
import threading
from pathlib import Path

import huggingface_hub
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from kvbaton.core.errors import StartupError
from kvbaton.models.checkpoint import Checkpoint

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HUB_SECONDS = 5.0
_FILES = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")
_WORDS = (
    "a prefiller computes the cache and pushes its pages layer by into decoder which counts them "
    "then streams one token after another while next step already runs on every slot"
)


def real_model() -> Path | None:
    """Its folder, downloaded if need be. None if it is not on this machine and no hub is in reach."""
    cached = [huggingface_hub.try_to_load_from_cache(MODEL, name) for name in _FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    if _hub_answers():
        with contextlib.suppress(StartupError):
            return Checkpoint(MODEL, weights=True).folder
    return None


def _hub_answers() -> bool:
    """Asked in a thread, because neither DNS nor the hub client's retries keep to a timeout."""
    answered = threading.Event()

    def ask() -> None:
        with contextlib.suppress(Exception):  # the hub's client raises many unrelated kinds
            url = huggingface_hub.hf_hub_url(MODEL, "config.json")
            huggingface_hub.get_hf_file_metadata(url, timeout=HUB_SECONDS)
            answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(HUB_SECONDS)
    return answered.is_set()


def write_tiny_model(folder: Path) -> None:
    """A config and a tokenizer of whole words, for `--load-format dummy`."""
    tokens = ["<unk>", *(f"▁{word}" for word in dict.fromkeys(_WORDS.split()))]
    tokenizer = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.add_special_tokens(["<unk>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }} {% endfor %}assistant:"
    (folder / "chat_template.jinja").write_text(template)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": len(tokens),
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
    }
    (folder / "config.json").write_text(json.dumps(config))
