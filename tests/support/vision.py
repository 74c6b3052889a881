"""Made-up photos, a tiny SmolVLM, and what transformers says about images."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw

from tests.support.checkpoints import EOS, TINY, byte_tokenizer
from tests.support.oracle import Oracle

REAL_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SPECIAL = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
SPECIAL += [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}:{% for part in turn.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}\n{% endfor %}assistant:"
)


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
    model = transformers.Idefics3ForConditionalGeneration(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = 0.3 if parameter.dim() == 1 else gain * parameter[0].numel() ** -0.5
            parameter.normal_(1 if "norm" in name and "weight" in name else 0, spread)
            parameter.copy_(parameter.bfloat16())
    model.save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"))
    for name, content in {
        "tokenizer_config": {"eos_token": "<|end|>", "tokenizer_class": "PreTrainedTokenizerFast"},
        "chat_template": {"chat_template": TEMPLATE},
        "processor_config": {"image_seq_len": 16, "processor_class": "Idefics3Processor"},
        "preprocessor_config": {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 192},
            "max_image_size": {"longest_edge": 64},
        },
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
