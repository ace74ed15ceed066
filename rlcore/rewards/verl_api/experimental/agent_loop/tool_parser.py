"""Stands in for `verl.experimental.agent_loop.tool_parser`. The built-in formats are read by the run's own parser."""

import json
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar

from pydantic import BaseModel

# parse_calls(format, token_ids, schemas) gives the text outside the calls, and each call's name and arguments.
ParseCalls = Callable[[str, list[int], list[dict[str, Any]]], tuple[str, Sequence[tuple[str, dict[str, Any]]]]]
PARSE_CALLS: ContextVar[ParseCalls] = ContextVar("parse_calls")  # set for the length of an episode


class FunctionCall(BaseModel):
    name: str
    arguments: str  # as JSON
    tool_call_id: str | None = None


class ToolParser:
    """A subclass overrides `extract_tool_calls`, and is named with `ToolParser.register`."""

    _registry: ClassVar[dict[str, type["ToolParser"]]] = {}
    _format = "hermes"

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @property
    def stop_token_ids(self) -> list[int]:
        return []

    async def extract_tool_calls(
        self, responses_ids: list[int], tools: Sequence[Any] | None = None
    ) -> tuple[str, list[FunctionCall]]:
        schemas = [tool if isinstance(tool, dict) else tool.model_dump(exclude_none=True) for tool in tools or ()]
        content, calls = PARSE_CALLS.get()(self._format, list(responses_ids), schemas)
        as_json = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in calls]
        return content, [FunctionCall(name=name, arguments=arguments) for name, arguments in as_json]

    @classmethod
    def get_tool_parser(cls, name: str, tokenizer: Any) -> "ToolParser":
        if name in cls._registry:
            return cls._registry[name](tokenizer)
        parser = ToolParser(tokenizer)
        parser._format = name
        return parser

    @classmethod
    def register(cls, name: str) -> Callable[[type["ToolParser"]], type["ToolParser"]]:
        def add(subclass: type[ToolParser]) -> type[ToolParser]:
            cls._registry[name] = subclass
            return subclass

        return add


class HermesToolParser(ToolParser):
    """Reads JSON within `<tool_call>` tags."""
