"""Settings under `actor_rollout_ref.rollout.multi_turn` and `actor_rollout_ref.rollout.agent`."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from rlcore.chat.names import check_format_name
from rlcore.settings.schema.kinds import Count, Positive, Section, one_or_more


def _known_format(name: str | None) -> str | None:
    check_format_name(name)
    return name


class MultiTurnSettings(Section):
    tool_config_path: str | None = None
    """A YAML file that lists [tool classes](agents.md#verls-tools-and-loops), in verl's form."""
    function_tool_path: str | None = None
    """A Python file whose functions are [tools](agents.md#tools)."""
    builtin_tools: Annotated[list[Literal["python", "calculator"]], one_or_more] = []
    """Built-in tools to offer. `python` runs code in the [sandbox](sandbox.md), and `calculator` does arithmetic."""
    environment_path: str | None = None
    """A Python file with an [environment class](agents.md#environments), whose methods are tools."""
    environment_name: str | None = None
    """The name of that class, or of a dict of classes. Unset: the file's one class that has a `reset` method."""
    format: Annotated[str | None, AfterValidator(_known_format)] = None
    """How the model writes a [tool call](agents.md#tool-call-formats). Unset: as its chat template does."""
    max_assistant_turns: Count | None = None
    """The most turns of the model in an episode with tools. The last turn's calls do not run. Unset: no limit."""
    max_user_turns: Count | None = None
    """The most rounds of tool results in an episode. Unset: no limit."""
    max_parallel_calls: Count = 1
    """The most tool calls of one turn that run. The model is told of any others."""
    max_tool_response_length: Count = 256
    """The most characters of a tool's result that the model sees."""
    tool_response_truncate_side: Literal["left", "right", "middle"] = "middle"
    """The part of a longer result that is removed."""
    tool_timeout_seconds: Positive = 60
    """The deadline of one tool call. After it, the model gets an error message."""

    @property
    def has_tools(self) -> bool:
        return bool(self.tool_config_path or self.function_tool_path or self.builtin_tools or self.environment_path)


class AgentSettings(Section):
    path: str | None = None
    """A Python file with [your own agent](agents.md#your-own-agent), `async def run(task, client)`."""
    name: str = "run"
    """The name of the agent's function in that file."""
    default_agent_loop: str | None = None
    """The loop for a row with no `agent_name`: `single_turn_agent`, `tool_agent` or a registered name. Unset: your own
    agent if there is one, `tool_agent` if there are tools and no row names a loop, and otherwise `single_turn_agent`.
    """
    agent_loop_config_path: str | None = None
    """A YAML file that lists [agent loop classes](agents.md#verls-tools-and-loops), in verl's form."""
    timeout_seconds: Positive = 600
    """The deadline of an episode. Time spent waiting for the model does not count."""
