"""The shapes of public models, and folders that hold them with no real weights."""

import json
import struct

import torch
from transformers import AutoConfig

from workers.model.vision import language_model_class

_KEYS = (
    *("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "tie_word_embeddings"),
)
_MODELS = {
    "qwen2.5-0.5b": ("qwen2", 896, 4864, 24, 14, 2, 64, 151936, True),
    "qwen2.5-1.5b": ("qwen2", 1536, 8960, 28, 12, 2, 128, 151936, True),
    "qwen2.5-3b": ("qwen2", 2048, 11008, 36, 16, 2, 128, 151936, True),
    "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, False),
    "qwen2.5-72b": ("qwen2", 8192, 29568, 80, 64, 8, 128, 152064, False),
    "qwen3-1.7b": ("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, True),
    "qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, True),
    "qwen3.5-9b": ("qwen3_5_text", 4096, 12288, 32, 16, 4, 256, 248320, False),
    "qwen3-30b-a3b": ("qwen3_moe", 2048, 6144, 48, 32, 4, 128, 151936, False),
    "llama-3.1-8b": ("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "gemma-2-2b": ("gemma2", 2304, 9216, 26, 8, 4, 256, 256000, True),
}
_DECODERS = {"qwen2.5-vl-3b": "qwen2.5-3b", "qwen2.5-vl-7b": "qwen2.5-7b"}
_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420}


def save_config(folder, name, tower=None, **changes):
    """`changes` are to the decoder, and `tower` has those to a vision tower."""
    sizes = _MODELS[_DECODERS.get(name, name)]
    settings = dict(zip(_KEYS, sizes, strict=True)) | {"max_position_embeddings": 32768} | changes
    if name in _DECODERS:
        del settings["model_type"]
        settings = {
            "model_type": "qwen2_5_vl",
            "text_config": settings | {"rope_parameters": {"rope_type": "default", "mrope_section": [16, 24, 24]}},
            "vision_config": _TOWER | {"out_hidden_size": settings["hidden_size"]} | (tower or {}),
            "tie_word_embeddings": settings["tie_word_embeddings"],
        }
    AutoConfig.for_model(**settings).save_pretrained(folder)
    return str(folder)


def save_zeros(folder, name, auto_class=None, **changes):
    """The weights are zeros in a sparse file, which takes no room on the disk."""
    save_config(folder, name, **changes)
    config = AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = (auto_class or language_model_class(config)).from_config(config)
    if name in _DECODERS:
        (folder / "preprocessor_config.json").write_text("{}")
    entries, end = {}, 0
    for tensor_name, parameter in model.named_parameters():
        start, end = end, end + 2 * parameter.numel()
        entries[tensor_name] = {"dtype": "BF16", "shape": list(parameter.shape), "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 64)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + end)
    return str(folder)
