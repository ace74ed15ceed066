"""Brings an agent's messages and tool schemas, as any OpenAI client sends them, into the form that templates take."""

import json
from collections.abc import Callable
from typing import Any

from rlcore.chat.parsing.calls import MAX_DEPTH, Tools, too_deep
from rlcore.data.errors import brief
from rlcore.data.messages import Messages

MAX_MESSAGES = 100_000
_TEXT_PARTS = ("text", "input_text", "output_text")


class BadMessages(ValueError):
    """The messages or tools of a request cannot be given to the model. The text says why."""


def normalise_messages(messages: Any) -> Messages:
    """Content becomes a string, and arguments a dict. Null fields go, and a tool's result gets the tool's name."""
    if not isinstance(messages, list | tuple) or not messages:
        raise BadMessages(f"messages must be a list of one or more messages, and is {brief(messages)}.")
    if len(messages) > MAX_MESSAGES:
        raise BadMessages(f"There are {len(messages):,} messages, and the limit is {MAX_MESSAGES:,}.")
    result = []
    names: dict[str, str] = {}
    for index, given in enumerate(messages):
        message = _message(given, f"messages[{index}]")
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", []) if "id" in call}
        if message["role"] == "tool" and message.get("tool_call_id") in names:
            message.setdefault("name", names[message["tool_call_id"]])
        result.append(message)
    return result


def normalise_tools(tools: Any) -> Tools:
    if tools is None:
        return []
    if not isinstance(tools, list | tuple):
        raise BadMessages(f"tools must be a list of schemas, and is {brief(tools)}.")
    result = []
    for index, tool in enumerate(tools):
        _check_depth(tool, f"tools[{index}]")
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not function.get("name") or not isinstance(function["name"], str):
            raise BadMessages(
                f'tools[{index}] must have the form {{"type": "function", "function": {{"name": ...}}}}, '
                f"and is {brief(tool)}."
            )
        result.append(_without_nulls(tool) | {"function": _without_nulls(function)})
    return result


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Applies `change` to every string in nested lists and dicts, keys included."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return value


def _message(given: Any, place: str) -> dict[str, Any]:
    _check_depth(given, place)
    if not isinstance(given, dict) or not isinstance(given.get("role"), str):
        raise BadMessages(f"{place} must be a dict with a role and content, and is {brief(given)}.")
    message = _without_nulls(given)
    if "content" not in message and message["role"] not in ("assistant", "tool"):
        raise BadMessages(f"{place} has no content.")
    message["content"] = _text(message.get("content", ""), place)
    for name in ("reasoning_content", "thinking", "tool_call_id", "name"):
        if not isinstance(message.get(name, ""), str):
            raise BadMessages(f"{place}.{name} must be a string, and is {brief(message[name])}.")
    if message.get("function_call"):
        raise BadMessages(f"{place} has function_call, which is OpenAI's old form. Use tool_calls.")
    if calls := message.pop("tool_calls", None):
        if message["role"] != "assistant" or not isinstance(calls, list | tuple):
            raise BadMessages(f"{place}.tool_calls must be a list, in an assistant's message.")
        message["tool_calls"] = [_call(call, f"{place}.tool_calls[{index}]") for index, call in enumerate(calls)]
    return message


def _text(content: Any, place: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise BadMessages(f"{place}.content must be a string or a list of text parts, and is {brief(content)}.")
    for part in content:
        is_text = isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)
        if not is_text:
            raise BadMessages(f"{place}.content has the part {brief(part)}, and the model reads text alone.")
    return "".join(part["text"] for part in content)


def _call(given: Any, place: str) -> dict[str, Any]:
    function = given.get("function", given) if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadMessages(f"{place} must have a function with a name, and is {brief(given)}.")
    arguments = function.get("arguments") or {}
    try:
        parsed = json.loads(arguments) if isinstance(arguments, str) else json.loads(json.dumps(arguments))
    except (ValueError, TypeError, RecursionError):
        parsed = None
    if not isinstance(parsed, dict) or too_deep(parsed):
        raise BadMessages(f"The arguments of {place} must be a JSON object, and are {brief(arguments)}.")
    call = {"type": "function", "function": {"name": function["name"], "arguments": parsed}}
    return call if given.get("id") is None else {"id": str(given["id"])} | call


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}


def _check_depth(value: Any, place: str) -> None:
    if too_deep(value):
        raise BadMessages(f"{place} is nested more than {MAX_DEPTH} levels deep.")
