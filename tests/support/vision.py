"""Made-up photos, tiny models that see, and what transformers says about images."""

import base64
import io
import json

import numpy as np
import safetensors.torch
import torch
import transformers
from PIL import Image, ImageDraw
from tokenizers import Tokenizer

from kvbaton.core.prompt_extras import ImageFile
from tests.support.checkpoints import EOS, FAMILY, TINY, byte_tokenizer
from tests.support.oracle import Oracle

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPECIAL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)
QWEN_SPECIAL = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"]
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN_TEXT = {
    "qwen3_vl": {},
    "qwen3_vl_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 48},
    "qwen3_5": FAMILY["qwen3_5_text"] | {"head_dim": 64},
    "qwen3_5_moe": FAMILY["qwen3_5_moe_text"] | {"head_dim": 64},
}


def photo(width, height, seed=0, colour="red"):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(150, 256, (4, 4, 3), np.uint8)).resize((width, height))
    ImageDraw.Draw(image).ellipse((width // 8, height // 4, width // 2, height * 3 // 4), colour)
    return image


def file_of(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


def asking(question, *files, **options):
    """Messages for OpenAI's API. A string is a URL."""
    urls = [
        each if isinstance(each, str) else f"data:image/png;base64,{base64.b64encode(each).decode()}"
        for each in files
    ]
    parts = [{"type": "image_url", "image_url": {"url": url, **options}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


def save_tiny_vision(folder, gain=1.3, **shape):
    """Tiles of 64 pixels and 16 tokens, and images scaled to 192."""
    torch.manual_seed(0)
    vision = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 3}
    config = transformers.Idefics3Config(
        text_config=TINY
        | {"model_type": "llama", "max_position_embeddings": 2048, "pad_token_id": 0}
        | shape,
        vision_config=vision | {"image_size": 64, "patch_size": 8},
        image_token_id=EOS + 1,
        pad_token_id=0,
    )
    _randomized(transformers.Idefics3ForConditionalGeneration(config), gain).save_pretrained(folder)
    files = {
        "processor_config": {"image_seq_len": 16, "processor_class": "Idefics3Processor"},
        "preprocessor_config": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 192},
            "max_image_size": {"longest_edge": 64},
        },
    }
    return _save_processor(folder, SPECIAL, TEMPLATE, files)


def save_tiny_qwen(folder, family, gain=1.3, **shape):
    """A token is a square of 8 pixels, and an image has from 4 to 150 of them."""
    torch.manual_seed(0)
    text = TINY | QWEN_TEXT[family] | {"max_position_embeddings": 2048} | shape
    is_vl = family.startswith("qwen3_vl")
    num_pairs = text["head_dim"] // (2 if is_vl else 8)
    section = [num_pairs - 2 * (num_pairs // 4), num_pairs // 4, num_pairs // 4]
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": section}
    vision = {"hidden_size": 48, "intermediate_size": 40, "depth": 3, "num_heads": 3, "patch_size": 4}
    vision |= {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 25}
    vision |= {"deepstack_visual_indexes": [0, 2]} if is_vl else {}
    ids = {"image_token_id": EOS + 1, "vision_start_token_id": EOS + 2, "vision_end_token_id": EOS + 3}
    config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=vision, **ids)
    model = _randomized(transformers.AutoModelForImageTextToText.from_config(config), gain)
    model.lm_head.weight.data[EOS + 1] = 0  # transformers would take it for an image's if it were drawn.
    model.save_pretrained(folder)
    if not is_vl:
        _add_mtp(folder / "model.safetensors", text["hidden_size"])
    processor = {"size": {"shortest_edge": 256, "longest_edge": 9600}, "patch_size": 4, "merge_size": 2}
    processor |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    template = TEMPLATE.replace("<image>", QWEN_IMAGE)
    return _save_processor(folder, QWEN_SPECIAL, template, {"preprocessor_config": processor})


@torch.no_grad()
def _randomized(model, gain):
    for name, parameter in model.named_parameters():
        is_gain = "norm" in name and "weight" in name and parameter.any()
        inputs = parameter.shape[-1] if "experts" in name else parameter[0].numel()
        parameter.normal_(1 if is_gain else 0, 0.3 if parameter.dim() == 1 else gain * inputs**-0.5)
        if name.endswith("A_log"):
            parameter.uniform_(-6, 0)
        parameter.copy_(parameter.bfloat16())
    return model


def _add_mtp(path, size):
    """A copy of the layer of attention. transformers passes over these tensors."""
    tensors, layer = safetensors.torch.load_file(path), "model.language_model.layers.1."
    tensors |= {name.replace(layer, "mtp.layers.0."): each for name, each in tensors.items() if layer in name}
    for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        tensors[f"mtp.{norm}.weight"] = torch.zeros(size)
    tensors["mtp.fc.weight"] = torch.eye(size, 2 * size)
    safetensors.torch.save_file(
        {name: each.clone() for name, each in tensors.items()}, path, {"format": "pt"}
    )


def _save_processor(folder, special, template, files):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in {
        "tokenizer_config": {"eos_token": "<|end|>", "tokenizer_class": "PreTrainedTokenizerFast"},
        "chat_template": {"chat_template": template},
        **files,
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


class VisionOracle(Oracle):
    def __init__(self, model):
        self.processor = transformers.AutoProcessor.from_pretrained(model, backend="pil")
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32
        ).eval()

    def show(self, question, *images, **options):
        """Returns the prompt. `check` is about these images from now on."""
        content = [*({"type": "image"} for _ in images), {"type": "text", "text": question}]
        text = self.processor.apply_chat_template(
            [{"role": "user", "content": content}], add_generation_prompt=True
        )
        self._inputs = self.processor(text=text, images=[list(images)], return_tensors="pt", **options)
        return self._inputs.input_ids[0].tolist()

    @torch.no_grad()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens]), pixel_values=self._inputs.pixel_values).logits[0]


class QwenOracle(Oracle):
    """Without transformers' whole processor, whose part for video needs torchvision."""

    def __init__(self, model):
        self.processor = transformers.Qwen2VLImageProcessorPil.from_pretrained(model)
        self.model = transformers.AutoModelForImageTextToText.from_pretrained(
            model, dtype=torch.float32
        ).eval()
        self._tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))

    def show(self, question, *images, **options):
        """As `VisionOracle.show`. It leaves in `files` what a router would send."""
        self._inputs = self.processor(list(images), return_tensors="pt", **options) if images else {}
        grids = self._inputs["image_grid_thw"].tolist() if images else []
        self.files = [
            ImageFile(file_of(image), columns * self.processor.patch_size, rows * columns // 4)
            for image, (_, rows, columns) in zip(images, grids, strict=True)
        ]
        pad = QWEN_SPECIAL[0]
        shown = "".join(QWEN_IMAGE.replace(pad, pad * each.tiles) for each in self.files)
        return self._tokenizer.encode(f"user:{shown}{question}assistant:").ids

    @torch.no_grad()
    def logits(self, tokens):
        ids = torch.tensor([tokens])
        kinds = (ids == self.model.config.image_token_id).int()
        self.model.model.rope_deltas = None  # It would use the last prompt's.
        return self.model(ids, mm_token_type_ids=kinds, use_cache=False, **self._inputs).logits[0]


def chat(cluster, messages, **settings):
    """(prompt, tokens, logprobs, usage)"""
    body = {
        "messages": messages,
        "max_tokens": 8,
        "temperature": 0,
        "logprobs": True,
        "return_token_ids": True,
    }
    response = cluster.client.post("/v1/chat/completions", json=body | settings)
    assert response.is_success, response.text
    [choice] = (answer := response.json())["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return answer["prompt_token_ids"], choice["token_ids"], logprobs, answer


def check_chat(cluster, oracle, question, *images, files=None, **options):
    prompt, tokens, logprobs, answer = chat(cluster, asking(question, *(files or map(file_of, images))))
    assert prompt == oracle.show(question, *images, **options.pop("processing", {}))
    oracle.check(prompt, tokens, logprobs, **options)
    return answer
