"""Tiny vision-language models, in folders like the published ones."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.modeling.models import COMMON, save_model

IMAGE, VIDEO = 60, 61
PROCESSOR_FILES = {
    "preprocessor_config.json": b'{"do_resize":  false}',
    "processor_config.json": b'{"image_seq_len":  4}',
    "video_preprocessor_config.json": b'{"fps":  2}',
}
# Each tower has more parameters than its decoder, so that it cannot be mistaken for the decoder unnoticed.
_TOWER = {"depth": 3, "hidden_size": 32, "intermediate_size": 128, "num_heads": 2, "patch_size": 2}
_QWEN_TOKENS = {
    "image_token_id": IMAGE,
    "video_token_id": VIDEO,
    "vision_start_token_id": 62,
    "vision_end_token_id": 63,
}
_LINEAR_ATTENTION = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
}
VISION_ARCHITECTURES = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "idefics3")
RELATED_ARCHITECTURES = ("qwen2_vl", "qwen3_vl_moe", "qwen3_5_moe", "glm4v", "smolvlm")
TILED_ARCHITECTURES = ("idefics3", "smolvlm")
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}


def vision_config(architecture, **text_changes):
    text = COMMON | text_changes
    quarter = text["head_dim"] // 8
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2 * quarter, quarter, quarter]}
    tower = _TOWER | {"out_hidden_size": text["hidden_size"]}
    if architecture.endswith("_moe"):
        text |= _EXPERTS
    if architecture in TILED_ARCHITECTURES:
        tower = {"num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
        tower |= {"image_size": 8, "patch_size": 2}
        settings = {"text_config": text | {"model_type": "llama"}, "image_token_id": IMAGE, "pad_token_id": 0}
    elif architecture == "qwen2_5_vl":
        tower |= {"fullatt_block_indexes": [1]}
        settings = {"text_config": text | {"rope_parameters": rope}, **_QWEN_TOKENS}
    elif architecture == "qwen2_vl":
        tower = {"depth": 3, "embed_dim": 32, "hidden_size": text["hidden_size"], "num_heads": 2, "patch_size": 2}
        settings = {"text_config": text | {"rope_parameters": rope}, **_QWEN_TOKENS}
    elif architecture == "glm4v":
        tower |= {"image_size": 8}
        rope |= {"partial_rotary_factor": 1.0}
        settings = {"text_config": text | {"rope_parameters": rope}, "image_token_id": IMAGE, "video_token_id": VIDEO}
    elif architecture.startswith("qwen3_vl"):
        tower |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [1]}
        text |= {"rope_parameters": rope | {"mrope_interleaved": True}, "tie_word_embeddings": True}
        settings = {"text_config": text, "tie_word_embeddings": True, **_QWEN_TOKENS}
    else:
        tower |= {"num_position_embeddings": 16}
        rope |= {"mrope_interleaved": True, "partial_rotary_factor": 1.0}
        settings = {"text_config": _LINEAR_ATTENTION | text | {"rope_parameters": rope}, **_QWEN_TOKENS}
    return AutoConfig.for_model(architecture, vision_config=tower, **settings)


def make_vision_model(architecture, seed=0, auto_class=AutoModelForImageTextToText, labels=2, **text_changes):
    config = vision_config(architecture, **text_changes)
    config.num_labels = labels
    torch.manual_seed(seed)
    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    return model.eval()


def save_vision_model(folder, architecture, **text_changes):
    """Also stores a processor, and a multi-token prediction head in another type, which transformers does not load."""
    save_model(folder, make_vision_model(architecture, **text_changes))
    tensors = load_file(folder / "model.safetensors") | {"mtp.fc.weight": torch.randn(8, 4).bfloat16()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    for name, content in PROCESSOR_FILES.items():
        (folder / name).write_bytes(content)
    return str(folder)


def stored_tensors(folder):
    """The tensors that a loader finds, by the index if there is one."""
    folder = Path(folder)
    if (folder / "model.safetensors").exists():
        return load_file(folder / "model.safetensors")
    files = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    shards = {file: load_file(folder / file) for file in set(files.values())}
    return {name: shards[file][name] for name, file in files.items()}


def is_text(name):
    return not any(part in name for part in ("visual.", "vision_model.", "connector.", "mtp."))


def assert_came_out_as_it_went_in(exported, original):
    """The architecture, names, shapes and types are the same, and so are the bits of all that is not the text model."""
    before, after = stored_tensors(original), stored_tensors(exported)
    assert {name: (t.shape, t.dtype) for name, t in after.items()} == {
        name: (t.shape, t.dtype) for name, t in before.items()
    }
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all(map(is_text, changed))
    old, new = (json.loads((Path(folder) / "config.json").read_text()) for folder in (original, exported))
    assert new == old
