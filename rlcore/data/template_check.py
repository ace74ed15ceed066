"""Checks that every message of a prompt reaches the text that the chat template renders.

Rendering a million prompts takes minutes, so one prompt of each kind stands for the others. Two prompts are of one
kind if a template has no reason to treat them differently: they have the same roles and message fields, hold the same
of the strings that the template searches content for, and are about as long.
"""

import re
from collections.abc import Hashable

from rlcore.data.errors import DataError, brief
from rlcore.data.messages import Messages
from rlcore.data.rows import Row
from rlcore.data.tokenize import ChatTokenizer

# Message fields that say something to the model. Others, such as `name`, `id` and earlier reasoning, may go unread.
_MEANINGFUL_FIELDS = ("tool_calls", "function_call", "function_calls", "tools", "functions", "documents", "context")
_LITERAL = r"""["']([^"'\\\s][^"'\\\n]*)["']"""
_SEARCHED_STRING = re.compile(
    rf"{_LITERAL}\s+(?:not\s+)?in\b|(?:split|partition|replace|startswith|endswith|find)\(\s*{_LITERAL}"
)
_TAG = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"
_WORD = re.compile(r"\w+")
_REMEDY = "or set actor_rollout_ref.model.custom_chat_template"


class TemplateCheck:
    """Call it with each row. It refuses a row if the model would not get all of its prompt."""

    def __init__(self, chat_tokenizer: ChatTokenizer) -> None:
        self._chat_tokenizer = chat_tokenizer
        searched = {first or second for first, second in _SEARCHED_STRING.findall(chat_tokenizer.template)}
        self._searched = sorted(searched, key=lambda text: (-len(text), text))
        self._control_text = re.compile("|".join([_TAG, *map(re.escape, self._searched)]))
        self._checked_kinds: set[Hashable] = set()

    def __call__(self, row: Row) -> None:
        kind = self._kind_of(row.prompt)
        if kind in self._checked_kinds:
            return
        messages = self._chat_tokenizer.messages_for_template(row)
        if messages:
            self._check_roles(row, messages)
            self._check_content(row, messages)
        self._checked_kinds.add(kind)

    def _kind_of(self, prompt: str | Messages) -> Hashable:
        messages: Messages = [{"role": None, "content": prompt}] if isinstance(prompt, str) else prompt
        kind: list[Hashable] = []
        length = 0
        for message in messages:
            content = message["content"]
            length += len(content)
            kind.append((message["role"], bool(content), *[text for text in self._searched if text in content]))
            if len(message) > 2:
                kind.append(tuple(name for name, value in message.items() if value))
        return (length.bit_length(), *kind)

    def _check_roles(self, row: Row, messages: Messages) -> None:
        """Renders a marker in place of each content, since a short content may be in the text by chance."""
        markers = [f"9081726354{number}0918273645" for number in range(len(messages))]
        marked = [message | {"content": marker} for message, marker in zip(messages, markers, strict=True)]
        text = self._render(row, marked)
        for message, marker in zip(messages, markers, strict=True):
            # A template may show a message's tool calls in place of its content, which is then empty.
            if marker not in text and message["content"].strip():
                raise DataError(
                    f"{row.place}: the chat template leaves out {self._describe(message)}.\n"
                    f"Give it a role that the template knows, move its text into a user message, {_REMEDY}."
                )
        if messages[-1]["role"] == "assistant" and not text.rstrip().endswith(markers[-1]):
            raise DataError(
                f"{row.place}: the prompt ends in an assistant message, so the model would answer its own turn.\n"
                "If the message is the answer, remove it. If the model should continue it, set "
                "data.apply_chat_template_kwargs.continue_final_message=true."
            )

    def _check_content(self, row: Row, messages: Messages) -> None:
        """Looks for each message's words in order, since templates may trim white space or quote the text as JSON."""
        text = self._render(row, messages)
        lowered = text.casefold()
        for number, message in enumerate(messages):
            pieces = self._control_text.split(message["content"])
            if message["role"] in ("assistant", "model"):
                pieces = pieces[-1:]  # templates strip an earlier turn's thinking on purpose
            position = 0
            for word in _WORD.findall(" ".join(pieces).casefold()):
                position = lowered.find(word, position)
                if position < 0:
                    raise DataError(
                        f"{row.place}: the chat template leaves out part of {self._describe(message)}.\n"
                        f"Reword the message, {_REMEDY}."
                    )
                position += len(word)
            for field in filter(message.get, _MEANINGFUL_FIELDS):
                without = {name: value for name, value in message.items() if name != field}
                if self._renders_as(text, row, [*messages[:number], without, *messages[number + 1 :]]):
                    raise DataError(
                        f"{row.place}: the chat template ignores the field {field!r} of {self._describe(message)}.\n"
                        f"Write it into the message's content, remove it, {_REMEDY}."
                    )

    def _renders_as(self, text: str, row: Row, messages: Messages) -> bool:
        try:
            return self._render(row, messages) == text
        except DataError:  # the template needs what was taken out, so it reads it
            return False

    def _render(self, row: Row, messages: Messages) -> str:
        return self._chat_tokenizer.render(row._replace(prompt=messages))

    def _describe(self, message: dict[str, str]) -> str:
        if message == self._chat_tokenizer.system_message:
            return "the system message of data.system_prompt"
        return f"the message {brief(message['content'])}, whose role is {brief(message['role'])}"
