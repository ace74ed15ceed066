"""The formats that put each call between `<tool_call>` tags: Hermes with JSON inside, and Qwen3-Coder with XML."""

import re
from collections.abc import Callable
from typing import Any

from rlcore.chat.parsing.calls import (
    MAX_CALLS,
    TOO_MANY_CALLS,
    BadCall,
    Call,
    Parsed,
    Tools,
    call_from_object,
    join_content,
    make_call,
    read_json,
)
from rlcore.chat.parsing.typed_values import parameter_schemas, typed_value

_OPEN = re.compile(r"<tool_call>\s*")
_CLOSE = re.compile(r"\s*+(?:</tool_call>|\Z|(?=<tool_call>))")  # a whole call is read even if its tag is left open
# Qwen3-Coder often leaves out the outer tags.
_OPEN_XML = re.compile(r"<tool_call>\s*|(?=<function=)")
_FUNCTION = re.compile(r"<function=([^<>\n]{1,256})>")
_PARAMETER = re.compile(r"\s*+<parameter=([^<>\n]{1,256})>")
_CLOSE_XML = re.compile(r"\s*+</function>(?:\s*+</tool_call>)?")


def parse_hermes(text: str, tools: Tools) -> Parsed:
    return _parse_blocks(text, _OPEN, lambda start: _read_hermes(text, start)) if tools else Parsed(text)


def parse_qwen3_coder(text: str, tools: Tools) -> Parsed:
    return _parse_blocks(text, _OPEN_XML, lambda start: _read_xml(text, start, tools)) if tools else Parsed(text)


def _parse_blocks(text: str, opening: re.Pattern[str], read: Callable[[int], tuple[Call, int]]) -> Parsed:
    calls: list[Call] = []
    problems: list[str] = []
    pieces = []
    piece_start = 0
    position = 0
    while match := opening.search(text, position):
        if len(calls) + len(problems) == MAX_CALLS:
            problems.append(TOO_MANY_CALLS)
            break
        try:
            call, position = read(match.end())
        except BadCall as error:
            problems.append(str(error))
            position = match.end() + text.startswith("<function=", match.end())
        else:
            calls.append(call)
            pieces.append(text[piece_start : match.start()])
            piece_start = position
    content = join_content([*pieces, text[piece_start:]]) if calls else text
    return Parsed(content, calls=calls, problems=problems)


def _read_hermes(text: str, start: int) -> tuple[Call, int]:
    value, end = read_json(text, start)
    close = _CLOSE.match(text, end)
    if not close:
        raise BadCall("its JSON is not followed by </tool_call>")
    return call_from_object(value), close.end()


def _read_xml(text: str, start: int, tools: Tools) -> tuple[Call, int]:
    function = _FUNCTION.match(text, start)
    if not function:
        raise BadCall("it does not start with <function=NAME>")
    schemas = parameter_schemas(tools, function[1].strip())
    arguments: dict[str, Any] = {}
    position = function.end()
    while parameter := _PARAMETER.match(text, position):
        end = text.find("</parameter>", parameter.end())
        if end < 0 or text.find("\n<parameter=", parameter.end(), end) >= 0:
            raise BadCall("a parameter is not closed with </parameter>")
        name = parameter[1].strip()
        value = text[parameter.end() : end].removeprefix("\n").removesuffix("\n")
        arguments[name] = typed_value(value, schemas.get(name))
        position = end + len("</parameter>")
    close = _CLOSE_XML.match(text, position)
    if not close:
        raise BadCall("its parameters are not followed by </function>")
    return make_call(function[1], arguments), close.end()
