"""OpenAI's Responses API, with no stored state: a request as the arguments of a `Chat`, and its turn as the reply.

This API splits an assistant's message into items: its reasoning, its text and each of its calls. They are merged
again when they come back, since only the same message continues the tokens that were sampled.
"""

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

_SEND_EVERYTHING = "Nothing is stored here, so send the whole conversation as input."
_REFUSED = {
    "background": "Wait for the response.",
    "conversation": _SEND_EVERYTHING,
    "previous_response_id": _SEND_EVERYTHING,
    "prompt": "Nothing is stored here, so send the prompt's text as instructions.",
}
_USED = {"input", "instructions", "max_output_tokens", "model", "stream", "tools"}
_NESTED = ("reasoning", "text")


def parse(body: Json) -> TurnRequest:
    refuse_parameters(body, _REFUSED)
    messages = _parse_input(body.get("input"))
    if instructions := optional(body.get("instructions"), str, "instructions"):
        messages.insert(0, {"role": "system", "content": instructions})
    if not messages:
        raise ValueError("input must have at least one message.")
    tools = [_parse_tool(tool, name) for name, tool in objects(body.get("tools"), "tools")]
    other_parameters = {name: value for name, value in body.items() if name not in {*_USED, *_REFUSED, *_NESTED}}
    for name in _NESTED:
        for key, value in (optional(body.get(name), dict, name) or {}).items():
            other_parameters[f"{name}.{key}"] = value
    return TurnRequest(
        messages=messages,
        tools=tools or None,
        max_tokens=positive_integer(body.get("max_output_tokens"), "max_output_tokens"),
        stop=[],
        n=1,
        model=optional(body.get("model"), str, "model") or MODEL_NAME,
        stream=bool(optional(body.get("stream"), bool, "stream")),
        include_usage=True,
        other_parameters=other_parameters,
    )


def _parse_input(value: Any) -> list[Message]:
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    messages: list[Message] = []
    for name, item in objects(value, "input"):
        message = _parse_item(item, name)
        if messages and _continues(messages[-1], message):
            calls = messages[-1].get("tool_calls", []) + message.get("tool_calls", [])
            messages[-1].update(message)
            if calls:
                messages[-1]["tool_calls"] = calls
        else:
            messages.append(message)
    return [{"role": message["role"], "content": None, **message} for message in messages]


def _continues(earlier: Message, part: Message) -> bool:
    """Whether `part` is of the same turn. A turn begins with any reasoning, and has at most one text."""
    if earlier["role"] != "assistant" or part["role"] != "assistant" or "reasoning_content" in part:
        return False
    return not ("content" in earlier and "content" in part)


def _parse_item(item: Json, name: str) -> Message:
    """An item as a message, or as a part of the assistant's."""
    match item.get("type") or "message":
        case "message":
            role = role_of(item, name)
            if role == "assistant" and item.get("content") == []:
                return {"role": role, "content": None}
            return {"role": role, "content": text_of(item.get("content"), f"{name}.content")}
        case "reasoning":
            key = "content" if item.get("content") else "summary"
            if not item.get(key) and item.get("encrypted_content"):
                raise ValueError(f"{name} is another server's encrypted reasoning, which cannot be read. Leave it out.")
            return {"role": "assistant", "reasoning_content": text_of(item.get(key) or "", f"{name}.{key}")}
        case "function_call":
            function = {key: checked(item.get(key), str, f"{name}.{key}") for key in ("name", "arguments")}
            call_id = checked(item.get("call_id"), str, f"{name}.call_id")
            return {"role": "assistant", "tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        case "function_call_output":
            return {
                "role": "tool",
                "content": text_of(item.get("output"), f"{name}.output"),
                "tool_call_id": checked(item.get("call_id"), str, f"{name}.call_id"),
            }
        case kind:
            raise ValueError(
                f"{name} has the type {kind!r}. Send only message, reasoning, function_call and "
                "function_call_output items."
            )


def _parse_tool(tool: Json, name: str) -> Json:
    require_function(tool, name)
    check_function(tool, name)
    # A chat template writes the keys in their order, and this is the order that models are trained with.
    function = {"name": None, "description": None, "parameters": None, **tool, "type": None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def reply(request: TurnRequest, turns: list[ChatTurn]) -> Json:
    (turn,) = turns
    status = "completed" if turn.finish_reason == "stop" else "incomplete"
    return {
        "id": _new_id("resp"),
        "object": "response",
        "created_at": int(time.time()),
        "model": request.model,
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
        "output": list(_output_items(turn.message, status)),
        "max_output_tokens": request.max_tokens,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [{"type": "function", **tool["function"]} for tool in request.tools or []],
        "usage": {
            "input_tokens": turn.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": turn.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": turn.prompt_tokens + turn.completion_tokens,
        },
    }


def _output_items(message: Message, status: str) -> Iterator[Json]:
    reasoning = message.get("reasoning_content")
    content = message.get("content")
    calls = message.get("tool_calls") or []
    if reasoning is not None:
        yield {
            "type": "reasoning",
            "id": _new_id("rs"),
            "status": "completed",
            "summary": [],
            "content": [{"type": "reasoning_text", "text": reasoning}],
        }
    if content is not None or not calls:
        yield {
            "type": "message",
            "id": _new_id("msg"),
            "status": status,
            "role": "assistant",
            "content": [] if content is None else [{"type": "output_text", "text": content, "annotations": []}],
        }
    for call in calls:
        yield {
            "type": "function_call",
            "id": _new_id("fc"),
            "status": "completed",
            "call_id": call["id"],
            "name": call["function"]["name"],
            "arguments": call["function"]["arguments"],
        }


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def stream(request: TurnRequest, turns: list[ChatTurn]) -> Iterator[str]:
    """The reply as server-sent events."""
    for number, (name, fields) in enumerate(_response_events(reply(request, turns))):
        event = {"type": f"response.{name}", "sequence_number": number, **fields}
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _response_events(response: Json) -> Iterator[tuple[str, Json]]:
    started: Json = {**response, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    yield "created", {"response": started}
    yield "in_progress", {"response": started}
    for index, item in enumerate(response["output"]):
        for name, fields in _item_events(item):
            yield name, {"output_index": index, **fields}
    yield response["status"], {"response": response}


def _item_events(item: Json) -> Iterator[tuple[str, Json]]:
    if item["type"] == "function_call":
        yield "output_item.added", {"item": {**item, "status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", {"item_id": item["id"], "delta": item["arguments"]}
        call = {"name": item["name"], "arguments": item["arguments"]}
        yield "function_call_arguments.done", {"item_id": item["id"], **call}
    else:
        yield "output_item.added", {"item": {**item, "status": "in_progress", "content": []}}
        for index, part in enumerate(item["content"]):
            position = {"item_id": item["id"], "content_index": index}
            logprobs: Json = {"logprobs": []} if part["type"] == "output_text" else {}
            yield "content_part.added", {**position, "part": {**part, "text": ""}}
            yield f"{part['type']}.delta", {**position, **logprobs, "delta": part["text"]}
            yield f"{part['type']}.done", {**position, **logprobs, "text": part["text"]}
            yield "content_part.done", {**position, "part": part}
    yield "output_item.done", {"item": item}
