"""Stands in for the part of `verl.experimental.agent_loop.utils` that copies of verl's tool loop import."""

from typing import Any

from rlcore.paths import absolute


def resolve_config_path(config_path: str) -> str:
    return str(absolute(config_path))


def build_gpt_oss_tool_response_text(messages: list[dict[str, Any]], tool_call_names: list[str]) -> str:
    """Tool results in gpt-oss's Harmony format, and then the start of the model's turn."""
    turns = [
        f"functions.{name} to=assistant<|channel|>commentary<|message|>{message['content']}<|end|>"
        for message, name in zip(messages, tool_call_names, strict=False)
    ]
    return "".join(f"<|start|>{turn}" for turn in [*turns, "assistant"])
