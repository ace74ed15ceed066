"""Renders an agent's conversation, fitted to what the chat template takes. No message is dropped without an error."""

import json
import re
from collections.abc import Container, Mapping
from datetime import datetime
from typing import Any

from rlcore.chat.messages import BadMessages, map_strings
from rlcore.chat.parsing.calls import Tools
from rlcore.chat.probes import TemplateProbes
from rlcore.chat.tokens import Tokens, valid_text
from rlcore.data.errors import brief
from rlcore.data.messages import Messages
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import first_line

_CLOCK_CALL = re.compile(r"""\bstrftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")


class Renderer:
    def __init__(self, chat_tokenizer: ChatTokenizer, tokens: Tokens, probes: TemplateProbes, harmony: bool) -> None:
        self._chat_tokenizer = chat_tokenizer
        self._tokens = tokens
        self._probes = probes
        self._harmony = harmony

    def render(
        self,
        messages: Messages,
        tools: Tools,
        trusted: Container[str] = (),
        now: datetime | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> str:
        """Returns the escaped prompt for normalised messages and tools.

        A content in `trusted` keeps its control tokens. A template that prints the date gets `now`. `options` are
        further variables of the template.
        """
        fitted = [self._fitted(message, trusted) for message in self._with_known_roles(messages)]
        fitted = self._chat_tokenizer.with_system_prompt(fitted)
        if tools and self._probes.needs_descriptions:
            tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
        tools = map_strings(tools, lambda text: self._tokens.escape(text, "system"))
        clock = _stopped_clock(self._chat_tokenizer.template_for(tools), now) if now else {}
        try:
            text = self._chat_tokenizer.render_messages(fitted, tools, **{**(options or {}), **clock})
        except Exception as error:  # a template is a program, and can raise anything
            raise BadMessages(f"The chat template refuses the conversation: {first_line(error)}") from error
        return self._tokens.restore_marks(text)

    def _with_known_roles(self, messages: Messages) -> Messages:
        """`developer` becomes `system`. Opening system messages are joined for a template that shows one alone."""
        result: Messages = []
        shown = {"user", "assistant"}
        for index, message in enumerate(messages):
            role = "system" if message["role"] == "developer" else message["role"]
            if role == "system" and len(result) == 1 and result[0]["role"] == role and not self._shows(role):
                result[0]["content"] += "\n\n" + message["content"]
                continue
            if role not in shown and (result or role != "system"):
                if not self._shows(role):
                    raise BadMessages(
                        f"messages[{index}] has the role {brief(message['role'])}, which the chat template does not "
                        "show there. Put its text into a user message."
                    )
                shown.add(role)
            if calls := message.get("tool_calls"):
                if not self._probes.shows_calls:
                    raise BadMessages(f"messages[{index}] has tool_calls, which the chat template does not show.")
                if len(calls) > 1 and not self._probes.shows_several_calls:
                    raise BadMessages(f"messages[{index}] has {len(calls)} calls, and the chat template shows one.")
            result.append(message | {"role": role})
        return result

    def _shows(self, role: str) -> bool:
        if role == "system":
            return self._probes.shows_later_system
        if role == "tool" and self._probes.shows_results:
            return True
        return self._probes.shows_role(valid_text(role))

    def _fitted(self, message: dict[str, Any], trusted: Container[str]) -> dict[str, Any]:
        role = message["role"]
        fitted: dict[str, Any] = map_strings(message, lambda text: self._tokens.escape(text, role))
        if role != "tool" and message["content"] in trusted:
            fitted["content"] = valid_text(message["content"])
        if "reasoning_content" in fitted and self._probes.reasoning_field:
            fitted[self._probes.reasoning_field] = fitted.pop("reasoning_content")
        if self._harmony and "tool_calls" in fitted and fitted["content"] and fitted.get("thinking"):
            # The template has one place for the text before a call, and refuses a message with both.
            fitted["thinking"] += "\n" + fitted["content"]
            fitted["content"] = ""
        if "tool_calls" in fitted and self._probes.needs_json_arguments:
            for call in fitted["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return fitted


def _stopped_clock(template: str, now: datetime) -> dict[str, Any]:
    """Options under which a template reads the time from a variable, where it would call `strftime_now`."""
    times = {time_format: now.strftime(time_format) for _, time_format in _CLOCK_CALL.findall(template)}
    if not times:
        return {}
    return {"chat_template": _CLOCK_CALL.sub(r"episode_start[\1\2\1]", template), "episode_start": times}
