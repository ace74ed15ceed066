"""Turns what a tool returns into the text that the model reads, and a reward."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from rlcore.rewards.grades import LARGEST_REWARD

ToolError = Literal["unknown_tool", "bad_arguments", "exception", "timeout"]
Output = tuple[str, float | None]  # a tool's text and reward

_NO_MEDIA = "the result has an image, a video or a sound, and a tool can return only text"


@dataclass(frozen=True)
class ToolResult:
    """The outcome of one tool call. With `error` set, `text` tells the model what went wrong."""

    text: str
    reward: float | None
    error: ToolError | None
    seconds: float


def plain_output(returned: Any) -> Output:
    """As in TRL: a list of content blocks gives its text, and anything else is converted with `str`."""
    if _is_tool_response(returned):
        if returned.image or returned.video:
            raise TypeError(_NO_MEDIA)
        return returned.text or "", None
    if type(returned).__module__.startswith("PIL."):
        raise TypeError(_NO_MEDIA)
    if isinstance(returned, list):
        kinds = {str(block.get("type")) if isinstance(block, Mapping) else None for block in returned}
        if kinds & {"image", "image_url", "video", "audio"}:
            raise TypeError(_NO_MEDIA)
        if kinds == {"text"} and all("text" in block for block in returned):
            return "".join(block["text"] for block in returned), None
    return str(returned), None


def verl_output(returned: Any) -> Output:
    """As in verl: a response, or `(response, reward, metrics)`. A dict becomes JSON, and no reward counts as 0."""
    parts = returned if isinstance(returned, tuple) else (returned,)
    if not 1 <= len(parts) <= 3:
        raise TypeError(f"a tool returns (response, reward, metrics), and this tuple has {len(parts)} items")
    response = parts[0]
    text = json.dumps(response, ensure_ascii=False) if isinstance(response, dict) else plain_output(response)[0]
    reward = parts[1] if len(parts) > 1 else None
    return text, 0.0 if reward is None else finite_reward(reward, "a tool's reward")


def finite_reward(value: Any, what: str) -> float:
    try:
        reward = float(value)
    except (TypeError, ValueError, OverflowError):
        reward = math.nan
    if not abs(reward) <= LARGEST_REWARD:
        raise ValueError(f"{what} must be a finite number, and is {value!r:.100}")
    return reward


def truncate(text: str, limit: int, side: str) -> str:
    """Keeps `limit` characters, and marks where the rest was with the words that verl uses."""
    if len(text) <= limit:
        return text
    if side == "left":
        return f"(truncated)...{text[-limit:]}"
    if side == "right":
        return f"{text[:limit]}...(truncated)"
    half = limit // 2
    return f"{text[:half]}...(truncated)...{text[len(text) - half :]}"


def _is_tool_response(value: Any) -> bool:
    """By name, since the class may be ours, an installed verl's or a checkout's."""
    return any(base.__name__ == "ToolResponse" for base in type(value).__mro__)
