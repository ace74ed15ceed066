"""OpenAI's Chat Completions API: a request as the arguments of a `Chat`, and its turns as the reply."""

import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

from trainer.endpoint.interface import ChatTurn, Message
from trainer.endpoint.parsing import (
    MODEL_NAME,
    Json,
    TurnRequest,
    check_function,
    checked,
    objects,
    optional,
    positive_integer,
    refuse_parameters,
    require_function,
    role_of,
    text_of,
)

MAX_CHOICES = 16
MAX_STOP_STRINGS = 64

_REFUSED = {
    "audio": "The model writes only text.",
    "function_call": "Use tools and tool_choice.",
    "functions": "Use tools.",
    "web_search_options": "Give the search as a function tool, which your agent runs itself.",
}
_USED = {"max_completion_tokens", "max_tokens", "messages", "modalities", "model", "n", "stop", "stream", "tools"}
# OpenAI's clients add these to a message that they received.
_CLIENT_FIELDS = {"annotations", "parsed"}


def parse(body: Json) -> TurnRequest:
    refuse_parameters(body, _REFUSED)
    if body.get("modalities") not in (None, ["text"]):
        raise ValueError("modalities must be ['text'], since the model writes only text.")
    messages = [_parse_message(message, name) for name, message in objects(body.get("messages"), "messages")]
    if not messages:
        raise ValueError("messages must have at least one message.")
    tools = [_parse_tool(tool, name) for name, tool in objects(body.get("tools"), "tools")]
    n = positive_integer(body.get("n"), "n") or 1
    if n > MAX_CHOICES:
        raise ValueError(f"n must be at most {MAX_CHOICES}. Send several requests for more.")
    limits = [positive_integer(body.get(name), name) for name in ("max_tokens", "max_completion_tokens")]
    stream_options = optional(body.get("stream_options"), dict, "stream_options") or {}
    return TurnRequest(
        messages=messages,
        tools=tools or None,
        max_tokens=min((limit for limit in limits if limit is not None), default=None),
        stop=_parse_stop(body.get("stop")),
        n=n,
        model=optional(body.get("model"), str, "model") or MODEL_NAME,
        stream=bool(optional(body.get("stream"), bool, "stream")),
        include_usage=bool(optional(stream_options.get("include_usage"), bool, "stream_options.include_usage")),
        other_parameters={name: value for name, value in body.items() if name not in {*_USED, *_REFUSED}},
    )


def _parse_message(given: Json, name: str) -> Message:
    """Takes off what clients add, so that a turn that is sent back equals the message that was sampled."""
    message = {key: value for key, value in given.items() if value is not None and key not in _CLIENT_FIELDS}
    message["role"] = role_of(given, name)
    if message["role"] == "assistant" and given.get("content") is None:
        message["content"] = None
    else:
        message["content"] = text_of(given.get("content"), f"{name}.content")
    for key in ("name", "reasoning_content", "tool_call_id"):
        optional(given.get(key), str, f"{name}.{key}")
    if calls := objects(message.pop("tool_calls", None), f"{name}.tool_calls"):
        message["tool_calls"] = [_parse_call(call, call_name) for call_name, call in calls]
    return message


def _parse_call(given: Json, name: str) -> Json:
    require_function({"type": "function", **given}, name)
    function = checked(given.get("function"), dict, f"{name}.function")
    arguments = function.get("arguments")
    # A call in a data set's prompt may be in transformers' form, with an object for its arguments and no id.
    if isinstance(arguments, dict):
        arguments = json.dumps(arguments, ensure_ascii=False)
    call: Json = {
        "type": "function",
        "function": {
            "name": checked(function.get("name"), str, f"{name}.function.name"),
            "arguments": checked(arguments, str, f"{name}.function.arguments"),
        },
    }
    if given.get("id") is not None:
        call["id"] = checked(given["id"], str, f"{name}.id")
    return call


def _parse_tool(tool: Json, name: str) -> Json:
    require_function(tool, name)
    check_function(checked(tool.get("function"), dict, f"{name}.function"), f"{name}.function")
    return tool  # as it came, since a chat template writes its keys in their order


def _parse_stop(value: Any) -> list[str]:
    stop = [value] if isinstance(value, str) else value
    if stop is None:
        return []
    if not isinstance(stop, list) or not all(isinstance(text, str) and text for text in stop):
        raise ValueError("stop must be a string or an array of strings, and none may be empty.")
    if len(stop) > MAX_STOP_STRINGS:
        raise ValueError(f"stop may have at most {MAX_STOP_STRINGS} strings.")
    return stop


def reply(request: TurnRequest, turns: list[ChatTurn]) -> Json:
    choices = [_choice(index, _finish_reason(turn), message=turn.message) for index, turn in enumerate(turns)]
    return {**_header(request, "chat.completion"), "choices": choices, "usage": _usage(turns)}


def stream(request: TurnRequest, turns: list[ChatTurn]) -> Iterator[str]:
    """The reply as server-sent events."""
    header = _header(request, "chat.completion.chunk")
    if request.include_usage:
        header["usage"] = None
    for index, turn in enumerate(turns):
        for delta in _deltas(turn.message):
            yield _event({**header, "choices": [_choice(index, None, delta=delta)]})
        yield _event({**header, "choices": [_choice(index, _finish_reason(turn), delta={})]})
    if request.include_usage:
        yield _event({**header, "choices": [], "usage": _usage(turns)})
    yield "data: [DONE]\n\n"


def _deltas(message: Message) -> Iterator[Json]:
    yield {"role": "assistant"}
    for key in ("reasoning_content", "content"):
        if message.get(key) is not None:
            yield {key: message[key]}
    for index, call in enumerate(message.get("tool_calls") or []):
        yield {"tool_calls": [{"index": index, **call}]}


def _event(chunk: Json) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


def _header(request: TurnRequest, kind: str) -> Json:
    return {"id": f"chatcmpl-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": request.model}


def _choice(index: int, finish_reason: str | None, **content: Json) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _finish_reason(turn: ChatTurn) -> str:
    if turn.finish_reason != "stop":
        return "length"
    return "tool_calls" if turn.message.get("tool_calls") else "stop"


def _usage(turns: list[ChatTurn]) -> Json:
    prompt_tokens = turns[0].prompt_tokens
    completion_tokens = sum(turn.completion_tokens for turn in turns)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
