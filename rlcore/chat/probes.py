"""Finds out what a chat template does, by rendering short sample conversations."""

import json
from functools import cached_property
from typing import Any

from rlcore.chat.parsing.calls import Call, Tools
from rlcore.chat.parsing.response_template import REASONING_FIELDS
from rlcore.chat.tokens import Tokens
from rlcore.data.messages import Messages
from rlcore.data.tokenize import ChatTokenizer

SAMPLE_ANSWER = "The-sample-answer"
_REASONING = "The-sample-reasoning"
_VALUE = "The-sample-value"
_LATER = "The-later-message"
_QUESTION = {"role": "user", "content": "The-sample-question"}
_ANSWERED = [_QUESTION, {"role": "assistant", "content": SAMPLE_ANSWER}]
_RESULT = {"role": "tool", "content": _LATER, "tool_call_id": "call00000", "name": "sample_tool"}
_PARAMETERS = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "description": "A number."},
        "text": {"type": "string", "description": "A text."},
    },
    "required": ["count", "text"],
}
SAMPLE_CALL = Call("sample_tool", {"count": 7, "text": _VALUE})
SAMPLE_TOOLS = [
    {"type": "function", "function": {"name": "sample_tool", "description": "A tool.", "parameters": _PARAMETERS}}
]


class TemplateProbes:
    """Each property renders its samples once."""

    def __init__(self, chat_tokenizer: ChatTokenizer, tokens: Tokens) -> None:
        self._chat_tokenizer = chat_tokenizer
        self._tokens = tokens

    @cached_property
    def shows_tools(self) -> bool:
        return SAMPLE_CALL.name in self._render([_QUESTION], SAMPLE_TOOLS)

    @cached_property
    def needs_descriptions(self) -> bool:
        bare = {"type": "function", "function": {"name": SAMPLE_CALL.name, "parameters": _PARAMETERS}}
        return not self._render([_QUESTION], [bare])

    @cached_property
    def needs_json_arguments(self) -> bool:
        """Whether a call's arguments must be a JSON string, where most templates take a dict."""
        return _VALUE not in self._render([_QUESTION, self._calling(SAMPLE_CALL.arguments), _RESULT], SAMPLE_TOOLS)

    @cached_property
    def shows_calls(self) -> bool:
        return _VALUE in self._after_result

    @cached_property
    def shows_several_calls(self) -> bool:
        message = self._call_message | {"tool_calls": self._call_message["tool_calls"] * 2}
        return self._render([_QUESTION, message, _RESULT, _RESULT], SAMPLE_TOOLS).count(_VALUE) == 2

    @cached_property
    def shows_results(self) -> bool:
        return _LATER in self._after_result

    @cached_property
    def shows_later_system(self) -> bool:
        return self.shows_role("system")

    def shows_role(self, role: str) -> bool:
        """Whether a message with this role is shown in the middle of a conversation."""
        return _LATER in self._render([*_ANSWERED, {"role": role, "content": _LATER}, _QUESTION])

    @cached_property
    def reasoning_field(self) -> str | None:
        """The field from which the template reads an assistant's reasoning, if there is one."""
        return next((name for name in REASONING_FIELDS if _REASONING in self._with_reasoning(name)), None)

    @cached_property
    def thinking_tags(self) -> tuple[str, str] | None:
        """What the template puts before and after that reasoning, such as `<think>` and `</think>`."""
        if self.reasoning_field is None:
            return None
        before, _, after = self._with_reasoning(self.reasoning_field).partition(_REASONING)
        markers = list(self._tokens.marker.finditer(before))
        closing = self._tokens.marker.match(after.lstrip())
        if not markers or not closing or closing[0] in self.turn_ends:
            return None
        return before[markers[-1].start() :].strip(), closing[0]

    @cached_property
    def sample_call(self) -> tuple[str, str]:
        """The sample conversation up to its call, and the rest of it."""
        return self._split_at_turn(self._after_result, SAMPLE_TOOLS)

    @cached_property
    def sample_answer(self) -> tuple[str, str]:
        """The same for an answer, with reasoning if the template takes any."""
        reasoning = {self.reasoning_field: _REASONING} if self.reasoning_field else {}
        return self._split_at_turn(self._render([_QUESTION, _ANSWERED[1] | reasoning], prompt=False), None)

    @cached_property
    def answer_end(self) -> str:
        """The token with which the model ends an answer, or "". In GLM's template it opens the user's turn."""
        return self._end_of_last_answer or self._end_of_earlier_answer

    @cached_property
    def call_end(self) -> str:
        """The token with which the model ends a turn of calls, or ""."""
        ending = self._after_result.partition(_VALUE)[2].partition(_LATER)[0]
        if self._end_of_last_answer and self._end_of_last_answer in ending:
            return self._end_of_last_answer
        if self._end_of_last_call:
            return self._end_of_last_call
        following = self._tokens.marker.findall(ending.removeprefix(self._after_last_call))
        return str(next((marker for marker in following if not marker.startswith("</")), ""))

    @cached_property
    def turn_ends(self) -> frozenset[str]:
        """The tokens that follow an assistant's turn."""
        return frozenset({self.answer_end, self._end_of_earlier_answer, self.call_end} - {""})

    @cached_property
    def closing_tokens(self) -> frozenset[str]:
        """The turn ends that belong to the turn, and do not depend on what follows it."""
        return frozenset({self._end_of_last_answer, self._end_of_last_call} - {""})

    @cached_property
    def _end_of_last_answer(self) -> str:
        return self._marker_after_answer(self._render(_ANSWERED, prompt=False))

    @cached_property
    def _end_of_earlier_answer(self) -> str:
        return self._marker_after_answer(self._render([*_ANSWERED, _QUESTION]))

    @cached_property
    def _after_last_call(self) -> str:
        return self._render([_QUESTION, self._call_message], SAMPLE_TOOLS, prompt=False).partition(_VALUE)[2].rstrip()

    @cached_property
    def _end_of_last_call(self) -> str:
        markers = self._tokens.marker.findall(self._after_last_call)
        ends_in_one = markers and self._after_last_call.endswith(markers[-1]) and not markers[-1].startswith("</")
        return str(markers[-1]) if ends_in_one else ""

    @cached_property
    def _after_result(self) -> str:
        return self._render([_QUESTION, self._call_message, _RESULT], SAMPLE_TOOLS)

    @cached_property
    def _call_message(self) -> dict[str, Any]:
        return self._calling(json.dumps(SAMPLE_CALL.arguments) if self.needs_json_arguments else SAMPLE_CALL.arguments)

    def _split_at_turn(self, text: str, tools: Tools | None) -> tuple[str, str]:
        prompt = self._render([_QUESTION], tools)
        pairs = enumerate(zip(prompt, text, strict=False))
        start = next((index for index, (first, second) in pairs if first != second), len(prompt))
        for match in self._tokens.marker.finditer(text):
            if match.start() < start < match.end():  # `<think>` and `<tool_call>` begin alike
                start = match.start()
        return text[:start], text[start:]

    def _calling(self, arguments: Any) -> dict[str, Any]:
        call = {"id": "call00000", "type": "function", "function": {"name": SAMPLE_CALL.name, "arguments": arguments}}
        return {"role": "assistant", "content": "", "tool_calls": [call]}

    def _with_reasoning(self, field: str) -> str:
        """Some templates show reasoning only in the last answer, and others only before a call."""
        answer = self._render([_QUESTION, _ANSWERED[1] | {field: _REASONING}], prompt=False)
        return answer + self._render([_QUESTION, self._call_message | {field: _REASONING}, _RESULT], SAMPLE_TOOLS)

    def _marker_after_answer(self, text: str) -> str:
        match = self._tokens.marker.match(text.partition(SAMPLE_ANSWER)[2].lstrip())
        return match[0] if match else ""

    def _render(self, messages: Messages, tools: Tools | None = None, prompt: bool = True) -> str:
        """Returns "" if the template refuses the sample."""
        try:
            return self._chat_tokenizer.render_messages(
                messages, tools, add_generation_prompt=prompt, continue_final_message=False
            )
        except Exception:  # a template is a program, and can raise anything
            return ""
