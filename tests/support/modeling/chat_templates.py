"""Real chat templates, read from the installed trl package, and small byte-level tokenizers to go with them."""

import importlib.util
from functools import cache
from pathlib import Path

import yaml
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from rlcore.chat.format import ChatFormat
from rlcore.data.tokenize import ChatTokenizer
from rlcore.settings.overrides import RECIPES
from rlcore.settings.schema.data import DataSettings

_RECIPE = yaml.safe_load((RECIPES / "quickstart_tools.yaml").read_text())
COMPACT_TEMPLATE = _RECIPE["actor_rollout_ref"]["model"]["custom_chat_template"]

_CHATML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_QWEN_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
_LLAMA = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|python_tag|>", "<|eot_id|>"]
_HARMONY = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|constrain|>", "<|call|>", "<|return|>"]
_GLM = ["[gMASK]", "<sop>", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", "<|endoftext|>"]
# By the start of a template's name: the special tokens, of which the last is the EOS, and the other added tokens.
_FAMILIES = {
    "qwen": (_CHATML, _QWEN_TAGS),
    "smollm": (_CHATML, []),
    "compact": (_CHATML, []),
    "llama": (_LLAMA, []),
    "gptoss": (_HARMONY, []),
    "glm": (_GLM, _QWEN_TAGS),
}
_CORPUS = 'system user assistant\n\nWhat is the product? The answer is 42.\n{"name": "multiply", "arguments": {"a": 6}}'


def tool_schema(name, **types):
    properties = {key: {"type": kind, "description": f"The {key}."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


TOOLS = [tool_schema("multiply", a="integer", b="integer"), tool_schema("search", query="string")]


def template_source(name):
    """Finds trl's folder without importing the package, which is slow."""
    if name == "compact":
        return COMPACT_TEMPLATE
    folder = Path(importlib.util.find_spec("trl").origin).parent
    return (folder / "chat_templates" / f"{name}.jinja").read_text()


def byte_tokenizer(template, special, tags=(), bos=None):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator([_CORPUS], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.add_special_tokens(list(special))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in tags])
    if bos:
        backend.post_processor = processors.TemplateProcessing(f"{bos} $A", None, [(bos, backend.token_to_id(bos))])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=special[-1], chat_template=template
    )


def family_tokenizer(name):
    """A new tokenizer with the template `name` and its family's added tokens."""
    special, tags = next(tokens for family, tokens in _FAMILIES.items() if name.startswith(family))
    return byte_tokenizer(template_source(name), special, tags, bos=special[0] if name.startswith("llama") else None)


def format_for(tokenizer, format=None, **template_options):
    return ChatFormat(ChatTokenizer(tokenizer, DataSettings(apply_chat_template_kwargs=template_options)), format)


@cache
def chat_format(name, **template_options):
    return format_for(family_tokenizer(name), **template_options)
