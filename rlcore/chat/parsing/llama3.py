"""Llama 3's format, in which a whole turn is one JSON object with `name` and `parameters`."""

import re

from rlcore.chat.parsing.calls import BadCall, Parsed, Tools, call_from_object, read_all_json

_TAG = "<|python_tag|>"
_START_OF_CALL = re.compile(r"""\{\s*+["'](?:name|parameters|type["']\s*+:\s*+["']function)["']""")


def parse_llama3(text: str, tools: Tools) -> Parsed:
    """An answer may be JSON too. It is a call if it has the tag, a name with arguments, or the name of a tool."""
    tagged = text.lstrip().startswith(_TAG)
    body = text.lstrip().removeprefix(_TAG).lstrip()
    if not tools or not (tagged or _START_OF_CALL.match(body)):
        return Parsed(text)
    try:
        value = read_all_json(body)
        if not tagged:
            has_arguments = "name" in value and ("parameters" in value or "arguments" in value)
            if not has_arguments and all(tool["function"]["name"] != value.get("name") for tool in tools):
                return Parsed(text)
        return Parsed("", calls=[call_from_object(value)])
    except BadCall as error:
        return Parsed(text, problems=[f'{error}. A call is a turn with one object that has "name" and "parameters"'])
