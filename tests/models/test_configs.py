"""Families are read without torch, and a config's digest outlives changes to its class."""

import subprocess
import sys
from dataclasses import dataclass, replace

from kvbaton.kernels.shapes import MoeConfig
from kvbaton.models.config import ModelConfig
from tests.support.big_models import DEEPSEEK_R1

IMPORT_EVERY_FAMILY = """
import importlib, sys
from kvbaton.models.registry import FAMILIES
for entry in FAMILIES.values():
    importlib.import_module(entry.module)
    assert "torch" not in sys.modules, entry.module
"""


@dataclass(frozen=True)
class LaterModelConfig(ModelConfig):
    sliding_window: int | None = None


@dataclass(frozen=True)
class LaterMoeConfig(MoeConfig):
    swiglu_limit: float = 0.0


def test_no_family_imports_torch():
    """The registry imports them by name, where import-linter cannot follow."""
    subprocess.run([sys.executable, "-c", IMPORT_EVERY_FAMILY], check=True)


def test_a_new_field_changes_the_digest_only_where_it_is_not_at_its_default():
    config = ModelConfig.parse(DEEPSEEK_R1)
    later = LaterModelConfig(**vars(config) | {"moe": LaterMoeConfig(**vars(config.moe))})
    assert later.digest == config.digest
    assert replace(later, sliding_window=128).digest != config.digest
    assert replace(later, moe=replace(later.moe, swiglu_limit=7.0)).digest != config.digest
