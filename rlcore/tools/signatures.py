"""What a function's signature says: its schema as a tool, and which arguments it takes."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, get_type_hints

from rlcore.errors import UserError, first_line

Schema = dict[str, Any]  # a tool in OpenAI's form: {"type": "function", "function": {"name": ...}}

_UNDESCRIBED = "(undescribed)"
_PYTHON_TYPES = {"integer": (int,), "number": (int, float), "boolean": (bool,), "array": (list,), "object": (dict,)}
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class BadArguments(Exception):
    """The arguments that the model wrote do not fit the tool."""


def function_schema(function: Callable[..., Any], name: str, is_method: bool = False) -> Schema:
    """The schema that transformers makes from type hints and a Google-style docstring, which may be incomplete here.

    With `is_method`, the function's first parameter is the instance.
    """
    from transformers.utils import chat_template_utils  # it imports torch, which takes seconds

    parameters = list(inspect.signature(function).parameters.values())[int(is_method) :]
    parameters = [parameter for parameter in parameters if parameter.kind not in _VARIADIC]
    summary, described, _ = chat_template_utils.parse_google_format_docstring(inspect.getdoc(function) or "")
    lines = [f"    {parameter.name}: {described.get(parameter.name) or _UNDESCRIBED}" for parameter in parameters]

    def completed() -> None: ...

    completed.__name__ = name
    completed.__doc__ = "\n".join([name, "", "Args:", *lines])
    completed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    completed.__annotations__ = {p.name: p.annotation for p in parameters if p.annotation is not p.empty}
    try:
        if any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in parameters):
            raise TypeError("a tool's arguments are passed by name, so remove the / from its parameters")
        namespace = getattr(inspect.unwrap(getattr(function, "func", function)), "__globals__", {})
        completed.__annotations__ = get_type_hints(completed, namespace)
        schema: Schema = chat_template_utils.get_json_schema(completed)
    except Exception as error:  # a hint that is written as a string is evaluated, and can raise anything
        raise UserError(
            f"Cannot describe the tool {name} to the model: {first_line(error).rstrip('.')}.\n"
            "Give each parameter a type hint such as int, str or list[str]. "
            "If the function is not meant as a tool, begin its name with an underscore."
        ) from error
    schema["function"]["description"] = summary or name.replace("_", " ")
    for parameter_schema in schema["function"]["parameters"]["properties"].values():
        if parameter_schema["description"] == _UNDESCRIBED:
            del parameter_schema["description"]
    return schema


def checked_arguments(function: Callable[..., Any], schema: Schema, arguments: dict[str, Any]) -> dict[str, Any]:
    """The model's arguments for a function, with "3" read as 3 where the schema asks for a number, and so on."""
    try:
        inspect.signature(function).bind(**arguments)
    except TypeError as error:
        raise BadArguments(str(error)) from None
    properties = schema["function"].get("parameters", {}).get("properties", {})
    return {name: _typed(name, value, properties.get(name, {}).get("type")) for name, value in arguments.items()}


def accepted(function: Callable[..., Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `keywords` that the function can take."""
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return dict(keywords)
    return {name: value for name, value in keywords.items() if name in parameters}


def required_parameters(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind not in _VARIADIC]


def _typed(name: str, value: Any, json_type: Any) -> Any:
    python_types = _PYTHON_TYPES.get(str(json_type))
    if python_types is None or not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        parsed = json.loads(value.lower() if json_type == "boolean" else value)
        if type(parsed) in python_types:
            return parsed
    raise BadArguments(f"'{name}' must be of type {json_type}")
