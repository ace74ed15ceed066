"""The plan's rows and warnings about tools and agents."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from rlcore.coded_warning import CodedWarning
from rlcore.settings.schema.rollout import RolloutSettings
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.types import SINGLE_TURN, TOOL_AGENT
from trainer.wording import count, listing


@dataclass(frozen=True)
class AgentFacts:
    rows: Mapping[str, int]  # of training and validation, by agent
    tools: Sequence[str]
    call_format: str | None


def describe_agents(rollout: RolloutSettings, facts: AgentFacts | None) -> dict[str, str]:
    """Returns the plan's rows by label, or none for a run of single turns. A dry run has no `facts`."""
    multi_turn = rollout.multi_turn
    agent = rollout.agent
    rows = {}
    if facts and set(facts.rows) - {SINGLE_TURN}:
        text = ", ".join(f"{name} for {count(number, 'row')}" for name, number in facts.rows.items())
        rows["Agents"] = f"{text}; an episode may spend {agent.timeout_seconds:g} s outside the model"
    elif not facts and (files := [path for path in (agent.path, agent.agent_loop_config_path) if path]):
        rows["Agents"] = f"from {listing(files)}"
    if multi_turn.has_tools:
        paths = (multi_turn.function_tool_path, multi_turn.tool_config_path, multi_turn.environment_path)
        tools = f"from {listing([*multi_turn.builtin_tools, *filter(None, paths)])}"
        if facts:
            tools = f"{listing(facts.tools) or 'none'}, called in the {facts.call_format} format"
        turns = (
            count(multi_turn.max_assistant_turns, "turn") if multi_turn.max_assistant_turns else "any number of turns"
        )
        rows["Tools"] = (
            f"{tools}; {turns}, each with up to {count(multi_turn.max_parallel_calls, 'call')}; a call may take "
            f"{multi_turn.tool_timeout_seconds:g} s and return {multi_turn.max_tool_response_length:,} characters"
        )
    return rows


def agent_warnings(rollout: RolloutSettings, facts: AgentFacts) -> Iterator[CodedWarning]:
    agent = rollout.agent
    has_loops = bool(agent.agent_loop_config_path)  # they may use the tools
    if rollout.multi_turn.has_tools and TOOL_AGENT not in facts.rows and not has_loops:
        yield CodedWarning(
            "tools_not_offered",
            f"no row gets the tools, since none uses {TOOL_AGENT}. Give rows that agent_name, or set "
            f"{ROLLOUT}.agent.default_agent_loop={TOOL_AGENT}.",
        )
    if (agent.path or has_loops) and set(facts.rows) <= {SINGLE_TURN}:
        yield CodedWarning(
            "agent_not_used",
            "every row gets a single turn, so your agent or agent loop never runs. Check the column agent_name, and "
            f"{ROLLOUT}.agent.default_agent_loop.",
        )
