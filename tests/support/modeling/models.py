"""Tiny real models and a tokenizer, saved as `from_pretrained` finds them."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

PAD, BOS, EOS = 0, 1, 2
CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)

COMMON = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_ALTERNATING = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {},
    "qwen3": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 5},
    "gpt2": {"resid_pdrop": 0.5, "attn_pdrop": 0.5, "embd_pdrop": 0.5},  # learned positions
    "gemma2": {**_ALTERNATING, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "granite": {"logits_scaling": 2.0},
    "gpt_oss": {**_ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 1},  # sinks and experts
    "bloom": {},  # its own attention, with ALiBi
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
}
UNPACKABLE = {"bloom", "mamba"}
HYBRID = {"lfm2"}  # hybrid_models.py has the others


def make_tokenizer(adds_bos=False, chat_template=CHAT_TEMPLATE):
    """50 tokens: one a character, and "ab"."""
    characters = string.ascii_lowercase + string.digits + " +-=:#.,?<"
    vocabulary = {token: index for index, token in enumerate(["<pad>", "<s>", "</s>", *characters, "ab"])}
    backend = Tokenizer(models.BPE(vocabulary, [("a", "b")]))
    backend.decoder = decoders.Fuse()
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def make_model(architecture="llama", seed=0, **overrides):
    """Its output layer has 64 rows, so it also samples ids that the tokenizer lacks."""
    settings = COMMON | ARCHITECTURES[architecture] | overrides
    if architecture in ("gpt2", "bloom", "mamba"):
        for key in ("head_dim", "num_key_value_heads", "intermediate_size"):
            del settings[key]
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings), dtype=torch.float32)
    with torch.no_grad():  # far from uniform, and with no bias or norm left at a value that would hide a fault
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    return model.eval()


def save_model(folder, model=None, tokenizer=None):
    (model or make_model()).save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def open_plain(path):
    is_whole = AutoConfig.from_pretrained(path).architectures[0].endswith("ForConditionalGeneration")
    auto_class = AutoModelForImageTextToText if is_whole else AutoModelForCausalLM
    return auto_class.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def scripted_model(folder, successors):
    """A model that all but certainly follows each token with the one that `successors` gives."""
    model = make_model("qwen2", hidden_size=64)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.zero_()
        model.model.norm.weight.fill_(1)
        model.model.embed_tokens.weight.copy_(torch.eye(64))
        for token, successor in successors.items():
            model.lm_head.weight[successor, token] = 3
    return save_model(folder, model)
