"""A turn that the model sampled, and the test of whether a later prompt still holds it."""

import json
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from rlcore.chat.format import ChatFormat
from rlcore.chat.parsing.calls import Call, Parsed, Tools


class Join(NamedTuple):
    """How a prompt begins: `ids` stand for its text up to `position`, where the control token `after`, if any, ends."""

    ids: list[int]
    position: int
    after: str


def calls_key(calls: Sequence[Call]) -> str:
    """Equal for calls that differ only in spacing and key order."""
    return json.dumps([[call.name, call.arguments] for call in calls], sort_keys=True)


class SampledTurn:
    def __init__(
        self,
        chat_format: ChatFormat,
        prompt: str,
        prompt_ids: Sequence[int],
        sampled_ids: Sequence[int],
        tools: Tools,
        stopped: bool,
        stop: Sequence[str],
    ) -> None:
        """`prompt` is the text of `prompt_ids`. `stopped` says that a stop token or one of `stop` ended the turn."""
        self._format = chat_format
        self.prompt = prompt
        self._ids = [*prompt_ids, *sampled_ids]
        self._tools = tools
        self.call_ids: list[str] = []
        text = chat_format.tokens.decode(sampled_ids)
        endings = [chat_format.tokens.hidden.get(token_id, "") for token_id in sampled_ids[-1:] if stopped]
        endings += [end for end in chat_format.probes.turn_ends if text.endswith(end)]
        self._ending = max(endings, key=len, default="")
        self._text = text.removesuffix(self._ending)
        # What an agent may send back for this turn. The first is what it is given.
        texts = self._around_stop_string(stop if stopped else ())
        self.readings = [self._parse(reading, self._ending) for reading in texts]

    def join(self, prompt: str) -> Join | None:
        """Returns how the turn's ids begin `prompt`, or None if the template or the agent has rewritten any of it."""
        if not prompt.startswith(self.prompt):
            return None
        start = len(self.prompt)
        verbatim = self._text + self._ending
        if prompt.startswith(verbatim, start) and not self._format.tokens.splits_a_token(prompt, start + len(verbatim)):
            return Join(self._ids, start + len(verbatim), self._ending)
        # A template writes a turn in its own way. It is the same turn if it parses to the same message.
        end = self._format.turn_end.search(prompt, start)
        if not end or _meaning(self._parse(prompt[start : end.start()], end[0])) not in map(_meaning, self.readings):
            return None
        if not self._ending:
            return Join(self._ids, end.start(), "")
        if self._ending == end[0] or end[0] in self._format.probes.closing_tokens:
            return Join(self._ids, end.end(), end[0])
        if self._ending in self._format.tokens.ids:
            # What follows needs the template's token, as with gpt-oss's `<|end|>` in place of `<|return|>`.
            return Join(self._ids[:-1], end.start(), "")
        return None

    def _parse(self, text: str, ending: str) -> Parsed:
        return self._format.parse(self.prompt, text, ending, self._tools)

    def _around_stop_string(self, stop: Sequence[str]) -> list[str]:
        """The text before the first stop string and the text up to its end, or else the whole text."""
        spellings = {spelling for text in stop for spelling in (text, self._format.tokens.escape(text, "assistant"))}
        found = [(self._text.find(text), len(text)) for text in spellings if text and text in self._text]
        if not found:
            return [self._text]
        start, length = min(found)
        return [self._text[:start], self._text[: start + length]]


def _meaning(parsed: Parsed) -> Hashable:
    reasoning = None if parsed.reasoning is None else parsed.reasoning.strip()
    return parsed.content.strip(), reasoning, calls_key(parsed.calls)
