"""Parses a turn with transformers, for a tokenizer that has a `response_template`."""

from typing import Any

from rlcore.chat.parsing.calls import BadCall, Parsed, Tools, make_call

REASONING_FIELDS = ("thinking", "reasoning_content", "reasoning")


def parse_with_tokenizer(tokenizer: Any, prompt: str, text: str, tools: Tools) -> Parsed:
    """`text` ends with its end-of-turn token. Raises `BadCall` if any part of the turn cannot be read."""
    try:
        message = tokenizer.parse_response(text, prefix=prompt, tools=tools or None)
        functions = [call.get("function", call) for call in message.get("tool_calls") or []]
        named = [(function.get("name"), function.get("arguments")) for function in functions]
    except Exception as error:  # the tokenizer's patterns and value parsers can raise anything
        raise BadCall("it is not in the form that the instructions show") from error
    reasoning = next((message[name] for name in REASONING_FIELDS if isinstance(message.get(name), str)), None)
    content = message.get("content")
    return Parsed(
        content=content if isinstance(content, str) else "",
        reasoning=reasoning,
        calls=[make_call(name, arguments) for name, arguments in named],
    )
