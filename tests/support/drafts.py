"""Tiny random draft heads, and what they should compute, in plain torch from their papers."""

import json
import shutil
from typing import ClassVar

import safetensors.torch
import torch
from torch.nn import functional

from tests.support.checkpoints import VOCAB_SIZE, edit_json, save_tiny
from tests.support.oracle import Oracle

FEW = {"logit_bias": {5: 30, 6: 30}}
"""With two tokens to choose from, even a random draft is often right."""
EAGLE_VOCAB = 260
LAYERS = 7
"""The fewest at which EAGLE-3 reads three different layers."""


def _random(*shape):
    made = torch.rand(shape) + 0.6 if len(shape) == 1 else torch.randn(shape) * shape[1] ** -0.5
    return made.bfloat16().float()


def _norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, 1e-6)


class Mtp:
    """DeepSeek-V3, section 2.2: a block of the model's own kind, on a projection of two normed vectors."""

    family, gain_offset = "deepseek_v3", 0
    one_layer: ClassVar = {"first_k_dense_replace": 0}

    def __init__(self, folder, **shape):
        self.target = save_tiny(folder / "target", self.family, **shape)
        self.oracle = Oracle(shutil.copytree(self.target, folder / "plain"))
        block = save_tiny(
            folder / "block", self.family, 1, **shape | {"num_hidden_layers": 1} | self.one_layer
        )
        self._block, config = Oracle(block).model.model, self.oracle.model.config
        size, stored = config.hidden_size, safetensors.torch.load_file(block / "model.safetensors")
        self._own = {"enorm": _random(size), "hnorm": _random(size), "eh_proj": _random(size, 2 * size)}
        added = {
            f"{name}.weight": each - self.gain_offset * ("norm" in name) for name, each in self._own.items()
        }
        added["shared_head.norm.weight"] = stored["model.norm.weight"]
        added |= {name.split(".", 3)[3]: tensor for name, tensor in stored.items() if ".layers." in name}
        path = self.target / "model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
        tensors |= {self.stored_name(name, config): each for name, each in added.items()}
        safetensors.torch.save_file(tensors, path, {"format": "pt"})
        edit_json(self.target / "config.json", lambda raw: raw.update(num_nextn_predict_layers=1))
        self.settings = {"method": "mtp"}

    def stored_name(self, name, config):
        return f"model.layers.{config.num_hidden_layers}.{name}"

    def states(self, tokens):
        return self.oracle.model.model(tokens[None]).last_hidden_state[0]

    def run(self, states, tokens):
        """The logits after the last position, and the state that it hands on."""
        own, model = self._own, self.oracle.model
        both = [_norm(model.model.embed_tokens(tokens), own["enorm"]), _norm(states, own["hnorm"])]
        out = self._block(inputs_embeds=(torch.cat(both, 1) @ own["eh_proj"].T)[None]).last_hidden_state[
            0, -1
        ]
        return model.lm_head(out), out


class GlmMtp(Mtp):
    family = "glm4_moe"


class QwenMtp(Mtp):
    """The same, with a layer of full attention and other names."""

    family, gain_offset = "qwen3_5_moe_text", 1
    one_layer: ClassVar = {"layer_types": ["full_attention"]}

    def stored_name(self, name, config):
        own = {
            "enorm": "pre_fc_norm_embedding",
            "hnorm": "pre_fc_norm_hidden",
            "eh_proj": "fc",
            "shared_head.norm": "norm",
        }.get(name.removesuffix(".weight"))
        return f"mtp.{own}.weight" if own else f"mtp.layers.0.{name}"


class Eagle:
    """EAGLE-3, section 3.1: low, middle and high features fused, then one decoder layer."""

    reads, flags = (2, LAYERS // 2, LAYERS - 3), ()

    def __init__(self, folder, **shape):
        self.target = save_tiny(folder / "target", "llama", **shape | {"num_hidden_layers": LAYERS})
        self.oracle, draft = Oracle(self.target), folder / "eagle3"
        raw = json.loads((self.target / "config.json").read_text())
        size, inner, dim = raw["hidden_size"], raw["intermediate_size"], raw["head_dim"]
        self._heads, self._dim = raw["num_attention_heads"], dim
        sizes = {
            "fc": (size, 3 * size),
            "norm": (size,),
            "lm_head": (EAGLE_VOCAB, size),
            "midlayer.hidden_norm": (size,),
            "midlayer.input_layernorm": (size,),
            "midlayer.post_attention_layernorm": (size,),
            "midlayer.self_attn.q_proj": (self._heads * dim, 2 * size),
            "midlayer.self_attn.k_proj": (dim, 2 * size),  # One KV head, where the target has two.
            "midlayer.self_attn.v_proj": (dim, 2 * size),
            "midlayer.self_attn.o_proj": (size, self._heads * dim),
            "midlayer.mlp.gate_proj": (inner, size),
            "midlayer.mlp.up_proj": (inner, size),
            "midlayer.mlp.down_proj": (size, inner),
        }
        tensors = {f"{name}.weight": _random(*each) for name, each in (sizes | self.more(size, dim)).items()}
        self._own = {name.split(".")[-2]: tensor for name, tensor in tensors.items()}
        self._ids = torch.cat([torch.arange(100), torch.arange(VOCAB_SIZE - EAGLE_VOCAB + 100, VOCAB_SIZE)])
        draft.mkdir()
        tensors["d2t"] = self._ids - torch.arange(EAGLE_VOCAB)
        raw = self.save(draft, tensors, raw | {"num_hidden_layers": 1, "num_key_value_heads": 1})
        (draft / "config.json").write_text(json.dumps(raw | {"draft_vocab_size": EAGLE_VOCAB}))
        self.settings = {"method": "eagle3", "model": str(draft)}

    def more(self, size, dim):
        return {}

    def save(self, draft, tensors, raw):
        """As its authors do. Returns the config."""
        torch.save(tensors, draft / "pytorch_model.bin")
        return raw

    def states(self, tokens):
        inputs, own = self.oracle.model(tokens[None], output_hidden_states=True).hidden_states, self._own
        parts = [inputs[layer][0] for layer in self.reads]
        if "fc_norm" in self.flags:
            parts = [_norm(part, own[str(index)]) for index, part in enumerate(parts)]
        x = torch.cat(parts, 1)
        return (_norm(x, own["input_norm"]) if "norm_before_fc" in self.flags else x) @ own["fc"].T

    def run(self, states, tokens):
        own, dim = self._own, self._dim
        embedded = self.oracle.model.model.embed_tokens(tokens)
        normed = _norm(states, own["hidden_norm"])
        x = torch.cat([_norm(embedded, own["input_layernorm"]), normed], 1)
        q, k, v = ((x @ own[f"{name}_proj"].T).unflatten(1, (-1, dim)).transpose(0, 1) for name in "qkv")
        if "q_norm" in own:
            q, k = _norm(q, own["q_norm"]), _norm(k, own["k_norm"])
        turns = torch.polar(
            torch.ones(1), torch.arange(len(x))[:, None] * 1e4 ** -(torch.arange(0, dim, 2) / dim)
        )
        q, k = (torch.view_as_real(torch.complex(*each.chunk(2, -1)) * turns).flatten(2) for each in (q, k))
        weights = (q[:, -1:] @ k.mT * dim**-0.5).softmax(-1)
        residual = normed if "norm_before_residual" in self.flags else states
        out = residual[-1] + own["o_proj"] @ (weights @ v).flatten()
        x = _norm(out, own["post_attention_layernorm"])
        out = out + own["down_proj"] @ (functional.silu(own["gate_proj"] @ x) * (own["up_proj"] @ x))
        logits = torch.full((VOCAB_SIZE,), -torch.inf)
        logits[self._ids] = own["lm_head"] @ _norm(out, own["norm"])
        return logits, _norm(out, own["norm"]) if "norm_output" in self.flags else out


class HeadlessEagle(Eagle):
    """It has no head of its own, and so all of the target's vocabulary."""

    def save(self, draft, tensors, raw):
        del tensors["lm_head.weight"], tensors["d2t"]
        self._own["lm_head"], self._ids = self.oracle.model.lm_head.weight, torch.arange(VOCAB_SIZE)
        return super().save(draft, tensors, raw)


class SpecForgeEagle(Eagle):
    """EAGLE-3.1, with the layers named by their outputs."""

    reads, flags = (2, 4, 5), ("fc_norm", "norm_output")

    def more(self, size, dim):
        return {f"fc_norm.{index}": (size,) for index in range(3)}

    def save(self, draft, tensors, raw):
        safetensors.torch.save_file(tensors, draft / "model.safetensors")
        layers = {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 3, 4]}}
        return raw | {"architectures": ["LlamaForCausalLMEagle3"]} | layers | dict.fromkeys(self.flags, True)


class SpeculatorsEagle(Eagle):
    """With a layer of Qwen3's kind."""

    reads, flags = (1, 3, 6), ("norm_before_fc", "norm_before_residual")

    def more(self, size, dim):
        return {"input_norm": (3 * size,)} | {f"midlayer.self_attn.{each}_norm": (dim,) for each in "qk"}

    def save(self, draft, tensors, raw):
        tensors = {name.replace("midlayer", "layers.0"): each for name, each in tensors.items()}
        safetensors.torch.save_file(tensors, draft / "model.safetensors")
        return dict.fromkeys(self.flags, True) | {
            "transformer_layer_config": raw | {"model_type": "qwen3"},
            "eagle_aux_hidden_state_layer_ids": self.reads,
        }


@torch.no_grad()
def head_logits(head, known, drafts):
    """For the token after `known` and `drafts`. The target has seen all of `known` but the last."""
    tokens = torch.tensor(known + drafts)
    states = head.states(tokens[: len(known) - 1])
    for end in range(len(known), len(tokens) + 1):
        logits, state = head.run(states, tokens[1:end])
        states = torch.cat([states, state[None]])
    return logits


class Smaller:
    """A draft of another shape than its target."""

    def __init__(self, folder, **shape):
        self.target = save_tiny(folder / "target", "qwen3", **shape)
        self.oracle = Oracle(self.target)
        draft = save_tiny(
            folder / "draft", "llama", **shape | {"num_hidden_layers": 2, "num_key_value_heads": 4}
        )
        self.settings = {"method": "draft_model", "model": str(draft)}


class Itself:
    def __init__(self, folder, **shape):
        self.target = save_tiny(folder / "target", "qwen3", **shape)
        self.oracle = Oracle(self.target)
        self.settings = {"method": "draft_model", "model": str(self.target)}


class Ngram(Itself):
    def __init__(self, folder, **shape):
        super().__init__(folder, **shape)
        self.settings = {"method": "ngram", "prompt_lookup_min": 1}


class WindowDraft:
    """Both have windows, and the draft is its target."""

    def __init__(self, folder, **shape):
        self.target = save_tiny(folder / "target", "gemma3_text", **shape)
        self.oracle = Oracle(self.target)
        self.settings = {"method": "draft_model", "model": str(self.target)}


def speculative_config(pair, drafts=3, **more):
    return json.dumps(pair.settings | {"num_speculative_tokens": drafts, "adaptive": False} | more)
