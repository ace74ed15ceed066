"""Decides which rollout function each row of the data gets, and refuses what a row asks for in vain."""

from collections.abc import Sequence

from rlcore.data.errors import DataError, brief
from rlcore.data.formats.columns import is_empty
from rlcore.data.prompt_columns import AGENT_COLUMNS
from rlcore.data.rows import Row, read_rows
from rlcore.errors import UserError, suggest
from rlcore.settings.schema import Settings
from rlcore.settings.verl_keys import ROLLOUT
from rlcore.types import SINGLE_TURN, TOOL_AGENT
from trainer.agents.agents import OWN_AGENT, Agents

_TOOL_KEYS = f"{ROLLOUT}.multi_turn.function_tool_path, tool_config_path, environment_path or builtin_tools"
_TOOL_FIELDS = ("tools_kwargs", "tool_selection")  # in extra_info


class AgentChooser:
    """Call it with each row. It returns the row with its `agent`, and the tools that its prompt is to show."""

    def __init__(self, agents: Agents, settings: Settings, files: Sequence[str]) -> None:
        self._agents = agents
        self._checked_tools: set[str] = set()
        self._ignores_eos = settings.actor_rollout_ref.rollout.ignore_eos
        given = settings.actor_rollout_ref.rollout.agent.default_agent_loop
        # verl's full config spells out its default, which would leave a user's own agent unused.
        if OWN_AGENT in agents.names and given in (None, SINGLE_TURN):
            self._default = OWN_AGENT
        elif given:
            try:
                self._default = self._known(given)
            except DataError as error:
                raise UserError(f"{ROLLOUT}.agent.default_agent_loop {error}") from None
        elif agents.toolbox and not any(_named_agent(row) for row in read_rows(files, settings.data)):
            self._default = TOOL_AGENT
        else:
            self._default = SINGLE_TURN

    def __call__(self, row: Row) -> Row:
        named = _named_agent(row)
        try:
            agent = self._known(named) if named else self._default
        except DataError as error:
            raise DataError(f"{row.place}: agent_name {error}") from None
        if agent != SINGLE_TURN:
            self._check_several_turns(row, agent)
        if agent not in (SINGLE_TURN, TOOL_AGENT):  # the user's code gets the whole row
            return row._replace(agent=agent)
        self._refuse_unread_fields(row, agent, is_chosen=bool(named))
        if agent == SINGLE_TURN:
            return row
        try:
            tools = self._agents.toolbox.schemas_for(row.columns, row.extra_info)
        except DataError as error:
            raise DataError(f"{row.place}: {error}") from None
        if str(tools) not in self._checked_tools:
            self._agents.chat_format.check_tools(tools)
            self._checked_tools.add(str(tools))
        prompt = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        return row._replace(prompt=prompt, agent=agent, tools=tools)

    def _check_several_turns(self, row: Row, agent: str) -> None:
        if self._ignores_eos:
            raise UserError(f"With {ROLLOUT}.ignore_eos, the first turn of {agent} would never end. Unset it.")
        if not isinstance(row.extra_info, dict):
            raise DataError(
                f"{row.place}: extra_info must be a record, since {agent} adds to it, and is {brief(row.extra_info)}.\n"
                "If it is JSON text, store the parsed value. Otherwise rename the column."
            )
        if agent == OWN_AGENT:
            self._agents.chat_format.check_template(with_tools=False)

    def _known(self, name: str) -> str:
        """Raises a `DataError` whose message goes on from the place where `name` was given."""
        names = self._agents.names
        name = SINGLE_TURN if name == "single_turn" else name
        if name in names:
            return name
        if name == TOOL_AGENT:
            if OWN_AGENT in names:  # data that was made for verl's tools, with an agent that brings its own
                return OWN_AGENT
            raise DataError(f"is {name}, but the run has no tools.\nSet {_TOOL_KEYS}.")
        raise DataError(
            f"is {brief(name)}, and the run has only: {', '.join(names)}.{suggest(name, names)}\n"
            f"Correct it, or list that loop in {ROLLOUT}.agent.agent_loop_config_path."
        )

    def _refuse_unread_fields(self, row: Row, agent: str, is_chosen: bool) -> None:
        for name in AGENT_COLUMNS:
            if name != "agent_name" and name in row.columns and not is_empty(row.columns[name]):
                remedy = f"Define the tools with {_TOOL_KEYS}" if name == "tools" else "verl keeps it in extra_info"
                raise DataError(
                    f"{row.place} has a value in the column {brief(name)}, which only your own agent could read.\n"
                    f"{remedy}. If the model does not need it, remove or rename it."
                )
        extra_info = row.extra_info if isinstance(row.extra_info, dict) else {}
        if is_chosen or agent == TOOL_AGENT:  # as in verl, whose data has fields that the row's loop does not read
            return
        for name in (*_TOOL_FIELDS, "interaction_kwargs"):
            if name in extra_info and not is_empty(extra_info[name]):
                remedy = f"Give it the agent_name {TOOL_AGENT}" if self._agents.toolbox else f"Set {_TOOL_KEYS}"
                raise DataError(
                    f"{row.place} has extra_info.{name}, but would get one turn with no tools.\n"
                    f"{remedy}. If one turn is meant, give it the agent_name {SINGLE_TURN}."
                )


def _named_agent(row: Row) -> str:
    name = row.columns.get("agent_name")
    return "" if is_empty(name) else str(name).strip()
