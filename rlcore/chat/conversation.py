"""The token ids of an episode's turns.

Each request is rendered whole by the chat template, so the template alone decides what the model reads. The text is
then compared with the earlier turns. As far as it holds one of them, that turn's ids are used, with the sampled ones
as they were sampled. Only text that the episode has not yet seen is tokenised.
"""

import hashlib
import json
from array import array
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate, groupby
from typing import Any

from rlcore.chat.format import ChatFormat
from rlcore.chat.messages import normalise_messages, normalise_tools
from rlcore.chat.parsing.calls import Call, Parsed, Tools
from rlcore.chat.parsing.response_template import REASONING_FIELDS
from rlcore.chat.sampled_turn import Join, SampledTurn, calls_key
from rlcore.data.messages import Messages
from rlcore.types import FinishReason


@dataclass(frozen=True)
class Reply:
    message: dict[str, Any]  # the assistant's message in OpenAI's form. Its content is None if it has only calls
    malformed: list[str]  # for the model, one for each call that could not be read


class Conversation:
    """One for each episode. Requests may branch from any earlier turn, and several may be under way at once.

    Text that spells a control token is read as ordinary text, so that no tool or environment can forge a turn. The
    exception is the task's own prompt, which is tokenised as the data's prompts are. That is `task_messages`, or
    without them the first request.
    """

    def __init__(self, chat_format: ChatFormat, task_messages: Messages | None = None) -> None:
        self._format = chat_format
        self._trusted = None if task_messages is None else _contents(task_messages)
        self._started = datetime.now()  # a template that prints the date must not change it at midnight
        self._turns: list[SampledTurn] = []
        self._ids_of_text: dict[str, list[int]] = {}
        self._prompts: dict[Hashable, str] = {}
        self._reasoning: dict[Hashable, str | None] = {}
        self._call_ids: set[str] = set()

    def prompt_ids(self, messages: Any, tools: Any = None) -> list[int]:
        """The context for the next turn. Raises `BadMessages`, or a `UserError` if the template does not fit."""
        messages = normalise_messages(messages)
        prompt = self._render(messages, normalise_tools(tools))
        encode = self._format.tokens.encode
        if join := self._longest_join(prompt, _call_ids(messages)):
            ids = join.ids + encode(prompt[join.position :], self._ids_of_text, after=join.after)
        else:
            ids = self._format.chat_tokenizer.with_bos(encode(prompt, self._ids_of_text))
        self._prompts[_histories(messages)[-1], _digest(ids)] = prompt
        return ids

    def add_reply(
        self,
        messages: Any,
        tools: Any,
        prompt_ids: Sequence[int],
        sampled_ids: Sequence[int],
        finish_reason: FinishReason,
        stop: Sequence[str] = (),
    ) -> Reply:
        """Records what the model sampled after `prompt_ids`, which are those of `messages`, and reads it."""
        messages = normalise_messages(messages)
        tools = normalise_tools(tools)
        history = _histories(messages)[-1]
        prompt = self._prompts.get((history, _digest(prompt_ids))) or self._render(messages, tools)
        turn = SampledTurn(
            chat_format=self._format,
            prompt=prompt,
            prompt_ids=prompt_ids,
            sampled_ids=sampled_ids,
            tools=tools,
            stopped=finish_reason == "stop",
            stop=stop,
        )
        parsed = turn.readings[0]
        self._call_ids |= _call_ids(messages)
        seed = _digest([*prompt_ids, *sampled_ids])
        turn.call_ids = [self._new_call_id(seed) for _ in parsed.calls]
        self._turns.append(turn)
        for reading in turn.readings:
            for key in _reply_keys(history, reading.content, reading.calls, turn.call_ids):
                self._reasoning[key] = parsed.reasoning
        malformed = [f"Error: a tool call could not be read, because {problem}." for problem in parsed.problems]
        return Reply(_openai_message(parsed, turn.call_ids), malformed)

    def _render(self, messages: Messages, tools: Tools) -> str:
        self._format.check_template(with_tools=bool(tools))
        if self._trusted is None:
            self._trusted = _contents(messages)
        restored = list(map(self._with_reasoning, messages, _histories(messages)))
        return self._format.renderer.render(restored, tools, trusted=self._trusted, now=self._started)

    def _with_reasoning(self, message: dict[str, Any], history: int) -> dict[str, Any]:
        """Most clients do not send reasoning back. It is put back here, and the template decides whether to show it."""
        if message["role"] != "assistant" or any(name in message for name in REASONING_FIELDS):
            return message
        call_ids = [call.get("id", "") for call in message.get("tool_calls", [])]
        for key in _reply_keys(history, message["content"], _calls(message), call_ids):
            if key in self._reasoning:
                reasoning = self._reasoning[key]
                return message if reasoning is None else message | {"reasoning_content": reasoning}
        return message

    def _longest_join(self, prompt: str, call_ids: set[str]) -> Join | None:
        """Among turns that read alike, the one whose call ids the agent sent wins, and then the latest."""
        latest_first = sorted(self._turns, key=lambda turn: len(turn.prompt))[::-1]
        for _, turns in groupby(latest_first, key=lambda turn: len(turn.prompt)):
            joins = [(join, call_ids.issuperset(turn.call_ids)) for turn in turns if (join := turn.join(prompt))]
            if joins:
                return max(joins, key=lambda found: (found[1], _reach(found[0])))[0]
        return None

    def _new_call_id(self, seed: bytes) -> str:
        """It comes from the tokens, so the order in which branches finish does not matter. Mistral needs 9 letters."""
        while (call_id := "c" + seed.hex()[:8]) in self._call_ids:
            seed = hashlib.sha256(seed).digest()
        self._call_ids.add(call_id)
        return call_id


def _reach(join: Join) -> int:
    """Where the turn's text ends, with or without an end token."""
    return join.position - len(join.after)


def _openai_message(parsed: Parsed, call_ids: list[str]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": parsed.content}
    if parsed.reasoning:
        message["reasoning_content"] = parsed.reasoning
    if parsed.calls:
        message["content"] = parsed.content or None
        message["tool_calls"] = [
            {
                "id": call_id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for call_id, call in zip(call_ids, parsed.calls, strict=True)
        ]
    return message


def _reply_keys(history: int, content: str, calls: list[Call], call_ids: list[str]) -> list[Hashable]:
    """A reply is known by what it says, together with its call ids or else the messages before it."""
    said = (content.strip(), calls_key(calls))
    return [(said, tuple(call_ids)), (said, history)] if call_ids else [(said, history)]


def _histories(messages: Messages) -> list[int]:
    """A hash of the messages before each one, and then of all of them."""
    said = [(message["role"], message["content"], calls_key(_calls(message))) for message in messages]
    return list(accumulate(said, lambda history, message: hash((history, message)), initial=0))


def _calls(message: dict[str, Any]) -> list[Call]:
    return [Call(**call["function"]) for call in message.get("tool_calls", [])]


def _call_ids(messages: Messages) -> set[str]:
    return {call["id"] for message in messages for call in message.get("tool_calls", []) if "id" in call}


def _contents(messages: Messages) -> set[str]:
    return {message["content"] for message in messages if message["role"] != "tool"}


def _digest(ids: Sequence[int]) -> bytes:
    return hashlib.sha256(array("q", ids)).digest()
