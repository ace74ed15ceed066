"""Tiny vision-language models with working processors, pictures for them, and what transformers makes of both."""

import base64
import hashlib
import io
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import AutoConfig, AutoTokenizer

from rlcore.types import PromptImage
from tests.support.modeling.chat_templates import byte_tokenizer, template_source
from tests.support.modeling.models import make_tokenizer, save_model
from tests.support.modeling.vision_models import IMAGE, TILED_ARCHITECTURES, make_vision_model, vision_config

_TILE_MARKERS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_IDEFICS_TOKENS = ["<fake_token_around_image>", "<global-img>", *_TILE_MARKERS, "<end_of_utterance>"]
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PLACEHOLDER{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def placeholder(architecture):
    """What the chat template writes for an image."""
    return "<image>" if architecture in TILED_ARCHITECTURES else "<|vision_start|><|image_pad|><|vision_end|>"


def make_image_tokenizer(architecture):
    """The usual tiny tokenizer, with a newline and the tokens for images at the ids that the configs give."""
    tokenizer = make_tokenizer(chat_template=_TEMPLATE.replace("PLACEHOLDER", placeholder(architecture)))
    tokenizer.add_tokens(["\n"])
    before, after = (_IDEFICS_TOKENS, ["<image>"]) if architecture in TILED_ARCHITECTURES else ([], _QWEN_TOKENS)
    unused = [f"<unused_{index}>" for index in range(IMAGE - len(tokenizer) - len(before))]
    tokenizer.add_tokens([*before, *unused, *after], special_tokens=True)
    assert tokenizer.convert_tokens_to_ids(after[0]) == IMAGE
    return tokenizer


def save_image_model(folder, architecture, **text_changes):
    """An image has 4 to 20 placeholders. Idefics3 has 4 for each of 3 or 5 tiles, and markers between them."""
    folder = Path(folder)
    save_model(folder, make_vision_model(architecture, **text_changes), make_image_tokenizer(architecture))
    return _with_processor(folder, architecture)


def save_with_real_template(folder, template):
    """All but the weights of a model with the published chat template of that name, and a byte-level tokenizer."""
    if template.startswith("qwen"):
        architecture, tags = "qwen3_vl", ["<tool_call>", "</tool_call>", "<think>", "</think>"]
        tokenizer = byte_tokenizer(template_source(template), [*_QWEN_TOKENS, "<|im_start|>", "<|im_end|>"], tags)
    else:
        architecture, special = "idefics3", ["<image>", "<unused>", "<|im_start|>", "<|begin_of_text|>"]
        tokenizer = byte_tokenizer(template_source(template), [*special, *_IDEFICS_TOKENS])
    config = vision_config(architecture, vocab_size=len(tokenizer), max_position_embeddings=4096)
    config.image_token_id = min(tokenizer.added_tokens_decoder)
    config.video_token_id = config.image_token_id + 1
    config.text_config.eos_token_id = tokenizer.eos_token_id
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return _with_processor(folder, architecture)


def _with_processor(folder, architecture):
    if architecture in TILED_ARCHITECTURES:
        sizes = {"size": {"longest_edge": 16}, "max_image_size": {"longest_edge": 8}}
        images = {"image_processor_type": "Idefics3ImageProcessor", **sizes}
        (folder / "processor_config.json").write_text(json.dumps({"image_seq_len": 4}))
    else:
        size = {"shortest_edge": 64, "longest_edge": 320}
        images = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 2, "size": size}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    return str(folder)


def picture(seed, width=12, height=8):
    """A PNG file of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@cache
def plain_processor(path):
    """The model's own processor. Qwen's goes without its video processor, which needs torchvision."""
    model_type, tokenizer = AutoConfig.from_pretrained(path).model_type, AutoTokenizer.from_pretrained(path)
    if model_type in TILED_ARCHITECTURES:
        images = transformers.Idefics3ImageProcessorPil.from_pretrained(path)
        tokens_in_tile = json.loads((Path(path) / "processor_config.json").read_text())["image_seq_len"]
        return transformers.Idefics3Processor(images, tokenizer, tokens_in_tile, tokenizer.chat_template)

    class WithoutVideo(
        transformers.Qwen2_5_VLProcessor if model_type == "qwen2_5_vl" else transformers.Qwen3VLProcessor
    ):
        @classmethod
        def get_attributes(cls):
            return ["image_processor", "tokenizer"]

    # The tiny GLM has Qwen's tokens, so only its pixels come from its own class.
    pixels_class = (
        transformers.Glm4vImageProcessorPil if model_type == "glm4v" else transformers.Qwen2VLImageProcessorPil
    )
    images = pixels_class.from_pretrained(path)
    return WithoutVideo(images, tokenizer, chat_template=tokenizer.chat_template)


@dataclass(frozen=True)
class PlainPrompt:
    ids: list[int]
    images: tuple[PromptImage, ...]
    processed: dict  # all that the processor returned

    def forward_arguments(self, response_ids=()):
        """The keyword arguments of the plain model's forward, for the prompt followed by a response."""
        arguments = dict(self.processed)
        added = torch.tensor([list(response_ids)], dtype=torch.long)
        tails = {"input_ids": added, "attention_mask": torch.ones_like(added), "mm_token_type_ids": 0 * added}
        return arguments | {name: torch.cat([arguments[name], tails[name]], 1) for name in tails if name in arguments}


def plain_prompt(path, text, files, **options):
    """What transformers' processor makes of `text`, in which `<image>` stands for each of `files` in turn."""
    processor = plain_processor(str(path))
    is_idefics = isinstance(processor, transformers.Idefics3Processor)
    text = text.replace("<image>", placeholder("idefics3" if is_idefics else "qwen"))
    pictures = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
    options |= {"add_special_tokens": False, "return_tensors": "pt"}
    processed = dict(processor(text=[text], images=pictures or None, **options))
    processed.pop("token_type_ids", None)
    unexpanded = processor.tokenizer(text, add_special_tokens=False)["input_ids"]
    places = [index for index, token in enumerate(unexpanded) if token == processor.image_token_id]
    images, added = [], 0
    for place, file, alone in zip(places, files, pictures, strict=True):
        length = processor(text=[processor.image_token], images=[alone], **options)["input_ids"].shape[1]
        images.append(PromptImage(file, hashlib.sha256(file).hexdigest(), place + added, place + added + length))
        added += length - 1
    return PlainPrompt(processed["input_ids"][0].tolist(), tuple(images), processed)


def plain_chat(path, messages, files, **options):
    """`plain_prompt` of messages with image parts, through the model's chat template. `options` are the template's."""
    options = {"add_generation_prompt": True} | options
    text = plain_processor(str(path)).tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return plain_prompt(path, text, files)


def in_parts(role, *content):
    """A message whose content has an image part for each None."""
    parts = [{"type": "image"} if part is None else {"type": "text", "text": part} for part in content]
    return {"role": role, "content": parts}


def data_url(file):
    return "data:image/png;base64," + base64.b64encode(file).decode()
