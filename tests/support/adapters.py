"""Random LoRA adapters, made and saved by peft, which is also their oracle."""

import peft
import torch

from kvbaton.lora.peft import read_adapter
from kvbaton.models.checkpoint import Checkpoint
from tests.support.oracle import Oracle

PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
KINDS = {
    "all": {"r": 8, "lora_alpha": 4, "target_modules": PROJECTIONS},
    "few": {"r": 3, "lora_alpha": 2, "target_modules": ["q_proj", "v_proj"], "use_rslora": True},
    "mixed": {
        "r": 4,
        "target_modules": PROJECTIONS[2:],
        "layers_to_transform": [0, 2],
        "rank_pattern": {"up_proj": 16},
        "alpha_pattern": {r"layers\.2\..*o_proj": 1},
    },
}


def save_adapter(folder, model, seed=0, spread=0.3, **config):
    """Returns the oracle of the adapted model."""
    torch.manual_seed(seed)
    oracle = Oracle(model)
    oracle.model = peft.get_peft_model(oracle.model, peft.LoraConfig(**config)).eval()
    with torch.no_grad():
        for name, parameter in oracle.model.named_parameters():
            if "lora_" in name:
                parameter.normal_(0, spread if "lora_B" in name else parameter.shape[-1] ** -0.5)
    oracle.model.save_pretrained(folder)
    return oracle


def save_kinds(folder, model, **options):
    """The oracle of each kind, and under None that of the model alone."""
    return {None: Oracle(model)} | {
        name: save_adapter(folder / name, model, seed, **options, **config)
        for seed, (name, config) in enumerate(KINDS.items())
    }


def reference(folder, name, model):
    """What a router would tell a node."""
    return (name, read_adapter(str(folder / name), Checkpoint(str(model)).config, 16)[1]) if name else ()
