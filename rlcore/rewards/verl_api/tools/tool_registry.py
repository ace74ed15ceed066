"""Stands in for `verl.tools.tool_registry`, with which an agent loop loads tools itself."""

from typing import Any

from rlcore.paths import absolute
from rlcore.rewards.verl_api.tools.function_tool import load_function_tools_from_path
from rlcore.tools.class_tools import load_class_tools


def initialize_tools_from_config(tools_config_file: str) -> list[Any]:
    return [tool.instance for tool in load_class_tools(absolute(tools_config_file))]


def load_all_tools(tool_config_path: str | None, function_tool_path: str | None) -> list[Any]:
    classes = initialize_tools_from_config(tool_config_path) if tool_config_path else []
    functions = load_function_tools_from_path(function_tool_path) if function_tool_path else []
    return [*classes, *functions]
