"""The tools and the environment of one episode."""

import asyncio
import logging
import time
import traceback
import uuid
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from rlcore.coded_warning import CodedWarning
from rlcore.rewards.environment_copy import Attributes, copy_attributes
from rlcore.rewards.verl_api.experimental.agent_loop.tool_agent_loop import AgentData
from rlcore.secrets.redaction import printable, redact
from rlcore.settings.schema.agents import MultiTurnSettings
from rlcore.tools.class_tools import ClassTool, ToolLifeCycle
from rlcore.tools.environments import Environment
from rlcore.tools.functions import FunctionTool
from rlcore.tools.results import Output, ToolError, ToolResult, finite_reward, plain_output, truncate, verl_output
from rlcore.tools.runner import UserCodeRunner
from rlcore.tools.signatures import BadArguments, Schema, accepted, checked_arguments
from rlcore.types import Task

logger = logging.getLogger(__name__)

# Only this much more of a long error is searched for secrets, at each end, than the model gets to see.
_LONGEST_SECRET = 8192


class ErrorLog:
    """Logs the first error of each type for each tool, without this package's frames in its traceback.

    A model makes the same mistake thousands of times.
    """

    def __init__(self) -> None:
        self._seen: set[tuple[str, type]] = set()

    def report(self, tool: str, error: Exception) -> None:
        if (tool, type(error)) not in self._seen:
            self._seen.add((tool, type(error)))
            shown = traceback.TracebackException.from_exception(error)
            shown.stack[:] = [frame for frame in shown.stack if Path(frame.filename).parent != Path(__file__).parent]
            trace = truncate("".join(shown.format()), 4 * _LONGEST_SECRET, "middle")
            text = f"the tool {tool} failed. Further errors of this type are only counted.\n{trace.rstrip()}"
            logger.warning(CodedWarning("tool_failed", printable(text)))


class ToolSession:
    """Made by `Toolbox.open`. Its calls may overlap."""

    def __init__(
        self,
        schemas: list[Schema],
        tools: Mapping[str, ClassTool | FunctionTool],
        task: Task,
        messages: list[dict[str, Any]],
        settings: MultiTurnSettings,
        runner: UserCodeRunner,
        errors: ErrorLog,
    ) -> None:
        self.schemas = schemas
        self.prompt_suffix: str | None = None  # what the environment's `reset` adds to the last message
        self._offered = {schema["function"]["name"]: schema for schema in schemas}
        self._tools = tools
        self._messages = messages
        self._prompt_length = len(messages)
        self._settings = settings
        self._runner = runner
        self._errors = errors
        self._life_cycles: dict[str, ToolLifeCycle] = {}
        self._environment: Any = None
        self._call_environment: Callable[..., Any] = runner.call
        tools_kwargs = task.extra_info.get("tools_kwargs") if isinstance(task.extra_info, Mapping) else None
        self._agent_data = AgentData(request_id=uuid.uuid4().hex, tools_kwargs=deepcopy(tools_kwargs or {}))

    @property
    def extra_fields(self) -> dict[str, Any]:
        """What verl's tools have put in `agent_data.extra_fields`. verl adds it to the reward's `extra_info`."""
        return self._agent_data.extra_fields

    async def reset(self, environment: Environment, row: dict[str, Any], call: Callable[..., Any]) -> None:
        """Makes this episode's instance of the environment. `call` runs all of its methods."""
        self._call_environment = call
        self._environment = await call(environment.factory)
        method = self._environment.reset
        observation = await call(partial(method, **deepcopy(accepted(method, row))))
        if observation is not None:
            if not isinstance(observation, str | list):
                raise TypeError(f"{environment.name}.reset must return text or None, not {type(observation).__name__}.")
            self.prompt_suffix = _encodable(plain_output(observation)[0])

    async def call(self, name: str, arguments: dict[str, Any]) -> ToolResult:
        """Calls a tool for the model. Whatever goes wrong becomes the result's text."""
        started = time.monotonic()
        seconds = self._settings.tool_timeout_seconds
        deadline = asyncio.timeout(seconds)
        reward = None
        error: ToolError | None = None
        if not isinstance(name, str) or name not in self._offered:
            error = "unknown_tool"
            text = f"Error: there is no tool {name!r:.100}. The tools are: {', '.join(self._offered) or 'none'}."
        else:
            try:
                async with deadline:
                    text, reward = await self._run(name, arguments)
            except BadArguments as problem:
                error = "bad_arguments"
                text = f"Error: bad arguments for {name}: {problem}."
            except Exception as problem:
                if deadline.expired():
                    error = "timeout"
                    text = f"Error: {name} did not finish within {seconds:g} seconds."
                    self._errors.report(
                        name, TimeoutError(f"It took over multi_turn.tool_timeout_seconds={seconds:g}.")
                    )
                else:
                    error = "exception"
                    text = f"Error: {name} raised {''.join(traceback.format_exception_only(problem)).strip()}"
                    self._errors.report(name, problem)
        limit = self._settings.max_tool_response_length
        if error is not None:
            text = redact(truncate(text, 2 * (limit + _LONGEST_SECRET), "middle"))
        text = _encodable(truncate(text, limit, self._settings.tool_response_truncate_side))
        return ToolResult(text=text, reward=reward, error=error, seconds=time.monotonic() - started)

    async def final_reward(self) -> float | None:
        """The environment's `get_reward`, if it has one. Call it once, when the conversation is over.

        It also puts the `calc_reward` of tools for verl 0.5 in `extra_fields`, under verl's `rollout_reward_scores`.
        """
        for name, life_cycle in self._life_cycles.items():
            score = await life_cycle.final_reward()
            if score is not None:
                self.extra_fields.setdefault("rollout_reward_scores", {})[name] = score
        get_reward = getattr(self._environment, "get_reward", None)
        if get_reward is None:
            return None
        return finite_reward(await self._call_environment(get_reward), "get_reward's result")

    async def copy_environment(self) -> Attributes | None:
        """The attributes of this episode's environment, if it has one, for a reward function that reads them."""
        if self._environment is None:
            return None
        attributes: Attributes = await self._call_environment(partial(copy_attributes, self._environment))
        return attributes

    async def close(self) -> None:
        await asyncio.gather(*(life_cycle.close() for life_cycle in self._life_cycles.values()))

    async def _run(self, name: str, arguments: dict[str, Any]) -> Output:
        if not isinstance(arguments, dict):
            raise BadArguments("they must be a JSON object")
        arguments = deepcopy(arguments)  # they are part of the conversation
        tool = self._tools.get(name)
        read_output: Callable[[Any], Output]
        if isinstance(tool, ClassTool):
            self._update_agent_data()
            returned = await self._life_cycle(name, tool).execute(arguments, self._agent_data)
            read_output = verl_output
        else:
            function = tool.function if tool else getattr(self._environment, name)
            call = self._runner.call if tool else self._call_environment
            returned = await call(partial(function, **checked_arguments(function, self._offered[name], arguments)))
            read_output = tool.read_output if tool else plain_output
        # Converting another object to text runs the user's code.
        output = read_output(returned) if type(returned) is str else await self._runner.call(read_output, returned)
        if isinstance(tool, ClassTool) and output[1] is not None:
            self._agent_data.tool_rewards.append(output[1])
        return output

    def _update_agent_data(self) -> None:
        roles = [message.get("role") for message in self._messages[self._prompt_length :]]
        self._agent_data.messages = deepcopy(self._messages)
        self._agent_data.assistant_turns = roles.count("assistant")
        self._agent_data.user_turns = max(roles.count("assistant") - 1, 0)

    def _life_cycle(self, name: str, tool: ClassTool) -> ToolLifeCycle:
        if name not in self._life_cycles:
            self._life_cycles[name] = ToolLifeCycle(
                tool=tool.instance,
                options=self._agent_data.tools_kwargs.get(name) or {},
                runner=self._runner,
                timeout_seconds=self._settings.tool_timeout_seconds,
                on_release_error=partial(self._errors.report, f"{name}.release"),
            )
        return self._life_cycles[name]


def _encodable(text: str) -> str:
    """Replaces halves of characters, which a tokenizer refuses."""
    return text.encode(errors="replace").decode()
