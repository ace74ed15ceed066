"""What both of OpenAI's APIs ask of an episode, and the checks of the fields that they share.

A request that cannot be used raises `ValueError`, whose message goes to the client.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic_core import from_json

from trainer.endpoint.interface import Message

Json = dict[str, Any]
T = TypeVar("T")

MODEL_NAME = "policy"

_TYPE_NAMES = {
    str: "a string",
    int: "an integer",
    float: "a number",
    bool: "true or false",
    list: "an array",
    dict: "an object",
}
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_ROLES = ("system", "developer", "user", "assistant", "tool")


@dataclass(frozen=True)
class TurnRequest:
    """The arguments of a `Chat`, and how the client wants the result."""

    messages: list[Message]
    tools: list[Json] | None
    max_tokens: int | None
    stop: list[str]
    n: int
    model: str
    stream: bool
    include_usage: bool
    other_parameters: Json  # those that the endpoint does not act on


def parse_body(data: bytes) -> Json:
    # Unlike the standard library's parser, this one limits nesting, to 200 levels, and refuses a lone surrogate,
    # which no tokenizer takes.
    try:
        body = from_json(data, allow_inf_nan=False)
    except ValueError as error:
        raise ValueError(f"The request's body is not valid JSON: {error}.") from None
    return checked(body, dict, "The request's body")


def checked(value: Any, kind: type[T], name: str) -> T:
    if type(value) is kind or (kind is float and type(value) is int):
        return value  # type: ignore[return-value]
    raise ValueError(f"{name} must be {_TYPE_NAMES[kind]}.")


def optional(value: Any, kind: type[T], name: str) -> T | None:
    return None if value is None else checked(value, kind, name)


def objects(value: Any, name: str) -> list[tuple[str, Json]]:
    """The objects of an array that may be null, each with the name by which an error refers to it."""
    items = optional(value, list, name) or []
    return [(f"{name}[{index}]", checked(item, dict, f"{name}[{index}]")) for index, item in enumerate(items)]


def positive_integer(value: Any, name: str) -> int | None:
    if value is not None and checked(value, int, name) < 1:
        raise ValueError(f"{name} must be at least 1.")
    return value


def refuse_parameters(body: Json, remedies: dict[str, str]) -> None:
    for name, remedy in remedies.items():
        if body.get(name) not in (None, False, "", []):
            raise ValueError(f"{name} is not supported. {remedy}")


def role_of(message: Json, name: str) -> str:
    role = message.get("role")
    if role not in _ROLES:
        raise ValueError(f"{name}.role must be one of {', '.join(_ROLES)}.")
    return "system" if role == "developer" else role  # few chat templates know the newer name


def text_of(content: Any, name: str) -> str:
    """Content as the one string that chat templates expect. Its parts are joined by newlines."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"{name} must be a string or an array of text parts.")
    texts = []
    for part_name, part in objects(content, name):
        if part.get("type") not in _TEXT_PARTS:
            raise ValueError(
                f"{part_name} has the type {part.get('type')!r}. The model reads only text, "
                "so leave out images, audio and files."
            )
        texts.append(checked(part.get("text"), str, f"{part_name}.text"))
    return "\n".join(texts)


def require_function(tool: Json, name: str) -> None:
    if tool.get("type") != "function":
        raise ValueError(
            f"{name} has the type {tool.get('type')!r}. Hosted and custom tools are not supported. "
            "Give it as a tool of the type 'function', which your agent runs itself."
        )


def check_function(function: Json, name: str) -> None:
    checked(function.get("name"), str, f"{name}.name")
    optional(function.get("description"), str, f"{name}.description")
    optional(function.get("parameters"), dict, f"{name}.parameters")
