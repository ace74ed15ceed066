"""Tools that are subclasses of verl's `BaseTool`: their YAML file, and their life cycle within an episode."""

import asyncio
import inspect
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from rlcore.errors import UserError, suggest
from rlcore.rewards.verl_api.experimental.agent_loop.tool_agent_loop import AgentData
from rlcore.rewards.verl_api.tools.schemas import OpenAIFunctionToolSchema
from rlcore.tools.config_files import import_class, read_config
from rlcore.tools.functions import schema_as_dict
from rlcore.tools.results import finite_reward
from rlcore.tools.runner import UserCodeRunner
from rlcore.tools.signatures import Schema, accepted, required_parameters
from rlcore.user_code import describe, verl

_KEY = "actor_rollout_ref.rollout.multi_turn.tool_config_path"
_ENTRY_KEYS = ("class_name", "config", "tool_schema")
_OWN_FUNCTION = "write it as a function, and set actor_rollout_ref.rollout.multi_turn.function_tool_path"
_NO_MCP = f"MCP tools are not supported, and verl removed them in 0.8. For each tool that you need, {_OWN_FUNCTION}."


@dataclass(frozen=True)
class ClassTool:
    schema: Schema
    instance: Any  # one for the whole run
    source_files: list[Path]


def load_class_tools(path: Path) -> list[ClassTool]:
    """Constructs each tool that the YAML file lists."""
    content = read_config(path, _KEY)
    entries = content.get("tools") if isinstance(content, dict) else None
    if not isinstance(entries, list) or not entries:
        raise UserError(f"{path} must have a list `tools`, whose entries have class_name, config and tool_schema.")
    return [_load(entry, path, f"{path}, tool {number}") for number, entry in enumerate(entries, start=1)]


def _load(entry: Any, path: Path, where: str) -> ClassTool:
    if not isinstance(entry, dict):
        raise UserError(f"{where} must have the keys class_name, config and tool_schema, and is {entry!r}.")
    config = entry.get("config") or {}
    if not isinstance(config, dict):
        raise UserError(f"{where}: config must hold keys and values, such as `type: native`.")
    if "mcp" in entry or config.get("type") == "mcp":
        raise UserError(f"{where}: {_NO_MCP}")
    for key in entry.keys() - set(_ENTRY_KEYS):
        hint = suggest(str(key), _ENTRY_KEYS) or " A tool's own options belong under config."
        raise UserError(f"{where} has the unknown key {key}.{hint}")
    if config.get("type", "native") != "native":
        raise UserError(f"{where}: config.type must be native, and is {config['type']!r}.")
    tool_class, files = _import_tool_class(entry.get("class_name"), path, where)
    if not callable(getattr(tool_class, "execute", None)):
        raise UserError(f"{where}: {tool_class.__name__} has no method execute. Make it a subclass of verl's BaseTool.")
    given_schema = _read_schema(entry.get("tool_schema"), where)
    try:
        instance = tool_class(config=config, tool_schema=given_schema)
        schema = schema_as_dict(getattr(instance, "tool_schema", None) or instance.get_openai_tool_schema())
    except (Exception, SystemExit) as error:
        cause = describe(error, inspect.getfile(tool_class))
        raise UserError(f"{where}: {tool_class.__name__} cannot be constructed: {cause}") from error
    return ClassTool(schema, instance, files)


def _import_tool_class(name: Any, path: Path, where: str) -> tuple[type, list[Path]]:
    try:
        return import_class(name, path, f"{where}, class_name")
    except UserError as error:
        if not (str(name).startswith("verl.tools.") and isinstance(error.__cause__, ModuleNotFoundError)):
            raise
        if verl.find_checkout() and error.__cause__.name != "verl":  # it is there, and needs a library
            raise
        if "mcp" in name:
            raise UserError(f"{where}: {_NO_MCP}") from error
        built_in = "Set actor_rollout_ref.rollout.multi_turn.builtin_tools=python in its place."
        own = f"Copy its file from verl 0.7 beside {path.name} and name that module in class_name, or {_OWN_FUNCTION}."
        remedy = built_in if "sandbox" in name else own
        raise UserError(f"{where}: {name} is not available, and verl removed its own tools in 0.8. {remedy}") from error


def _read_schema(given: Any, where: str) -> OpenAIFunctionToolSchema | None:
    if given is None:
        return None
    try:
        return OpenAIFunctionToolSchema.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(["tool_schema", *map(str, first["loc"])])
        raise UserError(f"{where}: {place} is not as OpenAI's tool schema has it: {first['msg']}.") from error


class ToolLifeCycle:
    """Calls one tool for one episode, in the way that the tool's version of verl did.

    verl 0.9.1 creates and releases an instance for each call. A tool whose `create` returns a bare id was written for
    0.5 or earlier, where the instance lasted for the episode and `calc_reward` was called at its end.
    """

    def __init__(
        self,
        tool: Any,
        options: Mapping[str, Any],
        runner: UserCodeRunner,
        timeout_seconds: float,
        on_release_error: Callable[[Exception], None],
    ) -> None:
        self._tool = tool
        self._options = options  # the row's `tools_kwargs` for this tool
        self._runner = runner
        self._timeout_seconds = timeout_seconds
        self._on_release_error = on_release_error
        self._creating = asyncio.Lock()
        self._lasting_id: str | None = None

    async def execute(self, arguments: dict[str, Any], agent_data: AgentData) -> Any:
        async with self._creating:
            instance_id = self._lasting_id or await self._create()
        try:
            return await self._call("execute", instance_id, arguments, agent_data=agent_data)
        finally:
            if instance_id != self._lasting_id:
                await self._release(instance_id)

    async def final_reward(self) -> float | None:
        """What `calc_reward` gives for an instance that has lasted for the episode."""
        if self._lasting_id is None or not hasattr(self._tool, "calc_reward"):
            return None
        return finite_reward(await self._call("calc_reward", self._lasting_id), "calc_reward's result")

    async def close(self) -> None:
        if self._lasting_id is not None:
            await self._release(self._lasting_id)

    async def _create(self) -> Any:
        new_id = uuid.uuid4().hex
        if not hasattr(self._tool, "create"):
            return new_id
        ids = [new_id] if "instance_id" in required_parameters(self._tool.create) else []
        # Newer tools read the dict `create_kwargs`, and older ones take its items as keywords, so they get both.
        created = await self._call("create", *ids, create_kwargs=self._options.get("create_kwargs") or {})
        if isinstance(created, tuple):
            return created[0]
        self._lasting_id = created or new_id
        return self._lasting_id

    async def _release(self, instance_id: Any) -> None:
        if not hasattr(self._tool, "release"):
            return
        try:
            async with asyncio.timeout(self._timeout_seconds):
                await self._call("release", instance_id)
        except Exception as error:  # the call's result is still good
            self._on_release_error(error)

    async def _call(self, name: str, *arguments: Any, **keywords: Any) -> Any:
        method = getattr(self._tool, name)
        # Parquet gives every row all the keys that any row has, with None for those that it lacks.
        from_row = {
            key: value for key, value in (self._options.get(f"{name}_kwargs") or {}).items() if value is not None
        }
        return await self._runner.call(partial(method, *arguments, **accepted(method, from_row | keywords)))
