"""Gives a type to an argument that the model wrote as bare text, from the tool's schema."""

from typing import Any

from rlcore.chat.parsing.calls import BadCall, Tools, read_all_json

_WORDS = {"true": True, "false": False, "null": None, "none": None}  # templates print these as Python does
_FITS: dict[type, set[str]] = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


def parameter_schemas(tools: Tools, name: str) -> dict[str, Any]:
    for tool in tools:
        parameters = tool["function"].get("parameters")
        properties = parameters.get("properties") if isinstance(parameters, dict) else None
        if tool["function"]["name"] == name and isinstance(properties, dict):
            return properties
    return {}


def typed_value(text: str, schema: Any) -> Any:
    """Text that fits none of the declared types stays a string, and the tool can say what is wrong with it."""
    word = text.strip().lower()
    try:
        value = _WORDS[word] if word in _WORDS else read_all_json(text)
    except BadCall:
        return text
    types = _declared_types(schema)
    if isinstance(value, float) and value.is_integer() and "integer" in types and "number" not in types:
        value = int(value)
    fitting = _FITS.get(type(value), set())
    return value if fitting and (not types or fitting & types) else text


def _declared_types(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    types = {name for name in _listed(schema.get("type")) if isinstance(name, str)}
    for choice in _listed(schema.get("anyOf")) + _listed(schema.get("oneOf")):
        types |= _declared_types(choice) or {"object"}  # a reference to a definition
    if any(isinstance(choice, str) for choice in _listed(schema.get("enum"))):
        types.add("string")
    return types | {"null"} if types and schema.get("nullable") else types


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
