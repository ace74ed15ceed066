"""Stands in for `verl.tools.function_tool`."""

import asyncio
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlcore.rewards.verl_api.tools.schemas import OpenAIFunctionToolSchema, ToolResponse
from rlcore.tools.functions import run_function_file
from rlcore.tools.results import verl_output
from rlcore.tools.signatures import function_schema


@dataclass
class FunctionTool:
    name: str
    fn: Callable[..., Any]
    tool_schema: OpenAIFunctionToolSchema

    @property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.fn)

    async def call(self, parameters: dict[str, Any]) -> Any:
        return await (self.fn(**parameters) if self.is_async else asyncio.to_thread(self.fn, **parameters))


FUNCTION_TOOL_REGISTRY: dict[str, FunctionTool] = {}


def function_tool(name: Any = None, *, schema: OpenAIFunctionToolSchema | dict[str, Any] | None = None) -> Any:
    """Registers a function as a tool. It is used bare, or with the tool's name or schema."""
    if callable(name):
        return function_tool(schema=schema)(name)

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        tool_name = name or function.__name__
        earlier = FUNCTION_TOOL_REGISTRY.get(tool_name)
        # A process may run one file twice, or the files of several runs, so only a clash within a module is an error.
        if earlier and earlier.fn is not function and _globals(earlier.fn) is _globals(function):
            raise ValueError(f"two functions are registered as the tool {tool_name}")
        tool_schema = OpenAIFunctionToolSchema.model_validate(schema or function_schema(function, tool_name))
        FUNCTION_TOOL_REGISTRY[tool_name] = FunctionTool(tool_name, function, tool_schema)
        return function

    return register


def get_function_tool(name: str) -> FunctionTool:
    return FUNCTION_TOOL_REGISTRY[name]


def load_function_tools_from_path(path: str) -> list[FunctionTool]:
    return run_function_file(path)[1]


def normalize_function_tool_return(ret: Any) -> tuple[ToolResponse, float | None, dict[str, Any]]:
    text, reward = verl_output(ret)
    metrics = ret[2] if isinstance(ret, tuple) and len(ret) == 3 else None
    return ToolResponse(text=text), reward, dict(metrics or {})


def _globals(function: Callable[..., Any]) -> object:
    return getattr(inspect.unwrap(function), "__globals__", function)
