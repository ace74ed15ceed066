"""Stands in for the part of `verl.experimental.agent_loop.tool_agent_loop` that tools and other loops use."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from rlcore.rewards.verl_api.experimental.agent_loop.agent_loop import AgentLoopBase


class AgentState(Enum):
    PENDING = "pending"
    GENERATING = "generating"
    PROCESSING_TOOLS = "processing_tools"
    TERMINATED = "terminated"


@dataclass
class AgentData:
    """What a tool's `execute` is told of its episode. State that outlasts a call belongs in `extra_fields`."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    image_data: Any = None
    video_data: Any = None
    audio_data: Any = None
    mm_processor_kwargs: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    request_id: str = ""
    tools_kwargs: dict[str, Any] = field(default_factory=dict)
    turn_scores: list[float] = field(default_factory=list)
    tool_rewards: list[float] = field(default_factory=list)
    user_turns: int = 0
    assistant_turns: int = 0
    extra_fields: dict[str, Any] = field(default_factory=dict)


class ToolAgentLoop(AgentLoopBase):
    """It can be imported, so that the loader can explain why a loop that is built on it is refused."""
