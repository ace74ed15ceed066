"""Finds the parameters of a request that ask for something other than what the episode does."""

from typing import Any

from rlcore.types import SamplingParams
from trainer.endpoint.parsing import TurnRequest, checked

# These have no effect on what a model writes.
_HARMLESS = {
    "max_tool_calls",  # it counts only the calls of hosted tools
    "metadata",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "reasoning.generate_summary",
    "reasoning.summary",
    "safety_identifier",
    "service_tier",
    "store",
    "stream_options",
    "user",
}
_NO_EFFECT_IF_GREEDY = {"min_p", "seed", "top_k", "top_p"}
_TYPES: dict[str, type] = {
    "chat_template_kwargs": dict,
    "frequency_penalty": float,
    "include": list,
    "logit_bias": dict,
    "logprobs": bool,
    "min_p": float,
    "parallel_tool_calls": bool,
    "presence_penalty": float,
    "repetition_penalty": float,
    "response_format": dict,
    "seed": int,
    "temperature": float,
    "top_k": int,
    "top_logprobs": int,
    "top_p": float,
}
# The values that ask for what every episode does. Some of the names are vLLM's and SGLang's.
_NEUTRAL_VALUES: dict[str, Any] = {
    "add_generation_prompt": True,
    "chat_template_kwargs": {},
    "continue_final_message": False,
    "echo": False,
    "frequency_penalty": 0,
    "ignore_eos": False,
    "logit_bias": {},
    "logprobs": False,
    "min_p": 0,
    "min_tokens": 0,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "text.format": {"type": "text"},
    "text.verbosity": "medium",
    "top_logprobs": 0,
    "truncation": "disabled",
    "verbosity": "medium",
}


def overridden_parameters(request: TurnRequest, sampling: SamplingParams) -> list[str]:
    """A parameter that is not known here is among them, since it might have changed the result."""
    names = []
    for name, value in request.other_parameters.items():
        if value is None:
            continue
        if name in _TYPES:
            checked(value, _TYPES[name], name)
        if not _is_satisfied(name, value, sampling, has_tools=bool(request.tools)):
            names.append(name)
    if any(tool["function"].get("strict") for tool in request.tools or []):
        names.append("tools.strict")  # it asks for constrained decoding
    return names


def _is_satisfied(name: str, value: Any, sampling: SamplingParams, has_tools: bool) -> bool:
    if name in _HARMLESS or (sampling.temperature == 0 and name in _NO_EFFECT_IF_GREEDY):
        return True
    match name:
        case "temperature" | "top_p" | "repetition_penalty":
            return value == getattr(sampling, name)
        case "top_k":
            return max(value, 0) == max(sampling.top_k, 0)
        case "tool_choice":
            return value == "auto" or (value == "none" and not has_tools)
        case "parallel_tool_calls":
            return value or not has_tools
        case "include":
            return "message.output_text.logprobs" not in value
    return name in _NEUTRAL_VALUES and value == _NEUTRAL_VALUES[name]
