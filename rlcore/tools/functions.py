"""Tools that are Python functions: plain ones, and those under verl's `@function_tool`."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from rlcore.errors import UserError
from rlcore.tools.results import Output, plain_output, verl_output
from rlcore.tools.signatures import Schema, function_schema
from rlcore.user_code import load_module, source_files, verl
from rlcore.user_code.provided import is_provided, provided

_KEY = "actor_rollout_ref.rollout.multi_turn.function_tool_path"


@dataclass(frozen=True)
class FunctionTool:
    schema: Schema
    function: Callable[..., Any]
    read_output: Callable[[Any], Output] = plain_output


def plain_tool(function: Callable[..., Any]) -> FunctionTool:
    name = getattr(getattr(function, "func", function), "__name__", "")  # a partial has its function's name
    if not callable(function) or not name.isidentifier():
        raise UserError(
            f"A tool must be a function with a name, since the model calls it by that, and not {function!r}."
        )
    return FunctionTool(function_schema(function, name), function)


def load_function_tools(location: str) -> list[FunctionTool]:
    """The functions that the file puts under `@function_tool`, or if there are none, its own public functions."""
    if is_provided(location):
        return [plain_tool(function) for function in provided(location).values()]
    module, registered = run_function_file(location)
    if registered:
        return [FunctionTool(schema_as_dict(tool.tool_schema), tool.fn, verl_output) for tool in registered]
    names = getattr(module, "__all__", None)
    if names is None:
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        names = [name for name in own if not name.startswith("_") and name != "main"]
    members: dict[str, Any] = {name: getattr(module, name, None) for name in names}
    functions = {name: value for name, value in members.items() if inspect.isfunction(inspect.unwrap(value))}
    if not functions:
        raise UserError(
            f"{location}, which {_KEY} names, defines no public function. A BaseTool class belongs in the YAML file "
            "of tool_config_path, and an environment class in the file of environment_path."
        )
    return [FunctionTool(function_schema(function, name), function) for name, function in functions.items()]


def run_function_file(location: str) -> tuple[ModuleType, list[Any]]:
    """Runs the file. Also returns verl's records of the functions that it and its imports register, sorted by name."""
    earlier = _registered()
    module = load_module(location, "tool file", _KEY)
    imported: set[Path | None] = {
        *source_files(location)[1:]
    }  # these run once in a process, however often the file is loaded
    found = [
        tool
        for name, tool in sorted(_registered().items())
        if _file_of(tool.fn) in imported or tool is not earlier.get(name)
    ]
    return module, found


def schema_as_dict(schema: Any) -> Schema:
    """Takes verl's `OpenAIFunctionToolSchema`."""
    return dict(schema.model_dump(exclude_unset=True, exclude_none=True))


def _registered() -> dict[str, Any]:
    registries = [module.FUNCTION_TOOL_REGISTRY for module in verl.imported_copies("tools.function_tool")]
    return {name: tool for registry in registries for name, tool in registry.items()}


def _file_of(function: Callable[..., Any]) -> Path | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return Path(code.co_filename) if code else None
