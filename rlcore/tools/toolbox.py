"""All the tools and environments of a run, and which of them each row of the data gets."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Self

from rlcore import user_code
from rlcore.data.errors import DataError, brief
from rlcore.errors import UserError, suggest
from rlcore.paths import absolute
from rlcore.settings.schema.agents import MultiTurnSettings
from rlcore.tools.class_tools import ClassTool, load_class_tools
from rlcore.tools.environments import Environment, Environments, describe_environments, find_environment
from rlcore.tools.functions import FunctionTool, load_function_tools, plain_tool
from rlcore.tools.runner import UserCodeRunner
from rlcore.tools.session import ErrorLog, ToolSession
from rlcore.tools.signatures import Schema
from rlcore.types import Task

_STAGES = ("create_kwargs", "execute_kwargs", "calc_reward_kwargs", "release_kwargs")


class Toolbox:
    """It is false if the run has no tool and no environment."""

    def __init__(
        self,
        tools: Sequence[ClassTool | FunctionTool],
        environments: Environments,
        source_files: Sequence[Path],
        settings: MultiTurnSettings,
        runner: UserCodeRunner,
    ) -> None:
        self.source_files = list(dict.fromkeys(source_files))
        self.tools = {_name(tool.schema): tool for tool in tools}
        self._environments = environments
        self._settings = settings
        self._runner = runner
        self._errors = ErrorLog()
        shared = [tool.schema for tool in tools]
        self._schemas = {key: _by_name(shared + found.schemas) for key, found in environments.items()}
        self._schemas = self._schemas or {None: _by_name(shared)}
        self._all_names = {name for schemas in self._schemas.values() for name in schemas}

    @classmethod
    def load(
        cls,
        settings: MultiTurnSettings,
        runner: UserCodeRunner,
        extra_functions: Sequence[Callable[..., Any]] = (),
    ) -> Self:
        """Runs the user's files."""
        tools: list[ClassTool | FunctionTool] = []
        files: list[Path] = []
        if settings.tool_config_path:
            path = absolute(settings.tool_config_path)
            with runner.as_shared_loop():
                class_tools = load_class_tools(path)
            tools += class_tools
            files += [path, *(file for tool in class_tools for file in tool.source_files)]
        if settings.function_tool_path:
            tools += load_function_tools(settings.function_tool_path)
            files += user_code.source_files(settings.function_tool_path)
        tools += map(plain_tool, extra_functions)
        environments: Environments = {}
        if settings.environment_path:
            environments = describe_environments(find_environment(settings.environment_path, settings.environment_name))
            files += user_code.source_files(settings.environment_path)
        return cls(tools, environments, files, settings, runner)

    def __bool__(self) -> bool:
        return bool(self.tools or self._environments)

    @property
    def names(self) -> list[str]:
        """Of every tool, those of the environments too."""
        return sorted(self._all_names)

    @property
    def gives_reward(self) -> bool:
        """Whether every episode has an environment with `get_reward`."""
        return bool(self._environments) and all(found.gives_reward for found in self._environments.values())

    def schemas_for(self, columns: Mapping[str, Any], extra_info: Any) -> list[Schema]:
        """The tools that a row is offered. Raises DataError, without the row's place, if the row asks for others."""
        offered = self._schemas[self._environment_key(columns)]
        extra_info = extra_info if isinstance(extra_info, Mapping) else {}
        self._check_tools_kwargs(extra_info.get("tools_kwargs"))
        selection = extra_info.get("tool_selection")
        if not selection:
            return list(offered.values())
        names = [selection] if isinstance(selection, str) else selection
        if not isinstance(names, list | tuple):
            raise DataError(f"extra_info.tool_selection must be a list of tools' names, and is {brief(selection)}.")
        for name in names:
            if str(name) not in offered:
                raise _unknown_tool("extra_info.tool_selection", name, list(offered))
        return [offered[name] for name in dict.fromkeys(map(str, names))]

    @asynccontextmanager
    async def open(self, task: Task, messages: list[dict[str, Any]]) -> AsyncIterator[ToolSession]:
        """Starts one episode. `messages` is its conversation, which the caller extends and tools get copies of."""
        key = self._environment_key(task.columns)
        session = ToolSession(
            schemas=self.schemas_for(task.columns, task.extra_info),
            tools=self.tools,
            task=task,
            messages=messages,
            settings=self._settings,
            runner=self._runner,
            errors=self._errors,
        )
        async with AsyncExitStack() as stack:
            if self._environments:
                # A column that chooses the environment is not passed on to it, as in TRL.
                row = {name: value for name, value in task.columns.items() if key is None or name != "environment"}
                await session.reset(self._environments[key], row, stack.enter_context(self._runner.one_thread()))
            stack.push_async_callback(session.close)
            yield session

    def _environment_key(self, columns: Mapping[str, Any]) -> str | None:
        if not self._environments:
            return None
        chosen = columns.get("environment")
        key = None if None in self._environments else str(chosen)
        if key not in self._environments:
            names = list(map(str, self._environments))
            found = "has no value" if chosen is None else f"is {brief(chosen)}"
            hint = "" if chosen is None else suggest(str(chosen), names)
            raise DataError(f"The column 'environment' {found}, and must be one of: {', '.join(names)}.{hint}")
        _check_columns(self._environments[key], columns)
        return key

    def _check_tools_kwargs(self, tools_kwargs: Any) -> None:
        for name, options in _filled_items(tools_kwargs, "extra_info.tools_kwargs"):
            if name not in self._all_names:
                raise _unknown_tool("extra_info.tools_kwargs", name, sorted(self._all_names))
            for stage, keywords in _filled_items(options, f"extra_info.tools_kwargs.{name}"):
                if stage in _STAGES:
                    _filled_items(keywords, f"extra_info.tools_kwargs.{name}.{stage}")


def _name(schema: Schema) -> str:
    return str(schema["function"]["name"])


def _by_name(schemas: Sequence[Schema]) -> dict[str, Schema]:
    named: dict[str, Schema] = {}
    for schema in schemas:
        if _name(schema) in named:
            raise UserError(f"Two tools have the name {_name(schema)}. Rename or remove one of them.")
        named[_name(schema)] = schema
    return named


def _check_columns(environment: Environment, columns: Mapping[str, Any]) -> None:
    for name in environment.required_columns:
        if name not in columns:
            raise DataError(
                f"{environment.name}.reset needs the column {name!r}, and the row has only: {', '.join(columns)}. "
                "Add the column, or give the parameter a default."
            )


def _filled_items(record: Any, field: str) -> list[tuple[str, Any]]:
    """A record's items, without the None that Parquet gives a row for the keys of other rows."""
    if record and not isinstance(record, Mapping):
        raise DataError(f"{field} must be a record of names and values, and is {brief(record)}.")
    return [(name, value) for name, value in (record or {}).items() if value is not None]


def _unknown_tool(field: str, name: Any, known: list[str]) -> DataError:
    return DataError(
        f"{field} names the tool {brief(name)}, and the tools are: {', '.join(known) or 'none'}."
        f"{suggest(str(name), known)} Correct the row, or add the tool."
    )
