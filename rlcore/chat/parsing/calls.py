"""What a parser returns, and the checks on a call that all formats share."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

MAX_CALLS = 256  # in one turn. Later ones are left as text, which also keeps parsing linear in the text's length
MAX_DEPTH = 64  # of nested lists and objects
TOO_MANY_CALLS = f"a turn can have at most {MAX_CALLS} calls"
_DECODER = json.JSONDecoder(strict=False)  # models write real newlines in the strings that hold code

Tools = list[dict[str, Any]]


class BadCall(ValueError):
    """Says why a call cannot be read, as a clause for the model."""


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Parsed:
    """One turn. `content` includes the text of each call that could not be read, and `problems` says why."""

    content: str
    reasoning: str | None = None  # "" is an empty thinking block, and None is no block
    calls: list[Call] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


Parser = Callable[[str, Tools], Parsed]


def no_calls(text: str, tools: Tools) -> Parsed:
    return Parsed(text)


def read_json(text: str, start: int = 0) -> tuple[Any, int]:
    """Returns the JSON value that begins at `start`, and the position after it."""
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise BadCall(f"it is not valid JSON ({error.msg.removesuffix(' at')})") from None
    except (ValueError, RecursionError):
        raise BadCall("its JSON is nested too deeply, or has a number that is too long") from None


def read_all_json(text: str) -> Any:
    text = text.strip()
    value, end = read_json(text)
    if end < len(text):
        raise BadCall("there is more text after its JSON")
    return value


def make_call(name: Any, arguments: Any) -> Call:
    """Also takes arguments that are JSON in a string, as in OpenAI's API."""
    if not isinstance(name, str) or not name.strip():
        raise BadCall('it has no "name" of a tool')
    if isinstance(arguments, str):
        arguments = read_all_json(arguments) if arguments.strip() else None
    if arguments is None:
        arguments = {}
    if not isinstance(arguments, dict):
        raise BadCall("its arguments are not a JSON object")
    if too_deep(arguments):
        raise BadCall(f"its arguments are nested more than {MAX_DEPTH} levels deep")
    try:
        json.dumps(arguments, allow_nan=False)
    except (ValueError, TypeError):
        raise BadCall("its arguments have a value that JSON cannot hold") from None
    return Call(name.strip(), arguments)


def call_from_object(value: Any) -> Call:
    """Reads `{"name": ..., "arguments": ...}`. Models also call the second key `parameters`."""
    if not isinstance(value, dict):
        raise BadCall("it is not a JSON object")
    arguments = value.get("arguments", value.get("parameters"))
    call = make_call(value.get("name"), arguments)
    if arguments is None and value.keys() - {"name", "arguments", "parameters", "type", "id"}:
        raise BadCall("its arguments are not in an object of their own")
    return call


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
        if not level:
            return False
    return True


def join_content(pieces: list[str]) -> str:
    """Joins the text around a turn's calls."""
    return "\n".join(piece.strip() for piece in pieces if piece.strip())
