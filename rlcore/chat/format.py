"""How a run's model writes its turns and tool calls, as its chat template and tokenizer tell."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from rlcore.chat.messages import BadMessages, map_strings, normalise_tools
from rlcore.chat.names import BUILT_IN_FORMATS, FORMAT_KEY, check_format_name
from rlcore.chat.parsing.calls import BadCall, Call, Parsed, Parser, Tools, no_calls
from rlcore.chat.parsing.harmony import NEXT_MESSAGE, parse_harmony
from rlcore.chat.parsing.llama3 import parse_llama3
from rlcore.chat.parsing.response_template import parse_with_tokenizer
from rlcore.chat.parsing.tagged import parse_hermes, parse_qwen3_coder
from rlcore.chat.probes import SAMPLE_ANSWER, SAMPLE_CALL, SAMPLE_TOOLS, TemplateProbes
from rlcore.chat.rendering import Renderer
from rlcore.chat.tokens import Tokens, any_of
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError

_PARSERS: dict[str, Parser] = {
    "hermes": parse_hermes,
    "qwen3_coder": parse_qwen3_coder,
    "llama3": parse_llama3,
    "gpt-oss": parse_harmony,
}
_TEMPLATE_KEY = "actor_rollout_ref.model.custom_chat_template"
_REMEDY = f"Use a model that is trained for tools, or set {_TEMPLATE_KEY} to a template"


class ChatFormat:
    """One for each run. A template that cannot do tools is refused only when there are tools."""

    def __init__(self, chat_tokenizer: ChatTokenizer, format: str | None = None) -> None:
        check_format_name(format)
        self.chat_tokenizer = chat_tokenizer
        self.tokens = Tokens(chat_tokenizer)
        self.probes = TemplateProbes(chat_tokenizer, self.tokens)
        self._requested = format
        # Within a Harmony turn, `<|end|>` also separates the reasoning from what follows.
        self.turn_end = re.compile(rf"(?:{any_of(self.probes.turn_ends).pattern})(?!{re.escape(NEXT_MESSAGE)})")
        self._built_in = next((name for name in BUILT_IN_FORMATS if self._reads_sample(name)), None)
        self._uses_tokenizer = format not in BUILT_IN_FORMATS and self._tokenizer_reads_sample()
        self.renderer = Renderer(chat_tokenizer, self.tokens, self.probes, harmony=self._built_in == "gpt-oss")

    @property
    def name(self) -> str | None:
        """The format in use: a built-in one, `response_template` for the tokenizer's parser, or None."""
        return "response_template" if self._uses_tokenizer else self._built_in

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a turn of the model. Its own stop tokens often lack some of them."""
        ends = {self.probes.answer_end, self.probes.call_end}
        if self._built_in == "llama3":
            ends.add("<|eom_id|>")
        return frozenset(self.tokens.ids[end] for end in ends & self.tokens.control)

    @cached_property
    def malformed_role(self) -> str:
        """The role in which to tell the model of a malformed call. Some templates refuse a result with no call."""
        return "tool" if self.probes.shows_role("tool") else "user"

    def check_tools(self, schemas: Any) -> None:
        """Raises a `UserError` unless the model can be shown these tools, call them and read their results."""
        try:
            tools = normalise_tools(schemas)
            if not tools:
                return
            self.check_template(with_tools=True)
            text = self.renderer.render([{"role": "user", "content": "?"}], tools)
        except BadMessages as error:
            raise UserError(f"The tools cannot be shown to the model. {error}") from error
        for tool in tools:
            if (name := tool["function"]["name"]) not in text:
                raise UserError(f"The chat template leaves out the tool {name!r}.\n{_REMEDY} that shows every tool.")

    def check_template(self, with_tools: bool) -> None:
        """Raises a `UserError` if the template cannot hold a conversation, or one with tools."""
        if not self.chat_tokenizer.template:
            raise UserError(
                "The model's tokenizer has no chat template, and a conversation needs one.\n"
                f"Use the model's instruct version, or set {_TEMPLATE_KEY}."
            )
        if with_tools:
            self._check_template_for_tools()
        if not self._reads_answer:
            raise UserError(
                "The chat template drops or refuses an answer, or puts text around it that cannot be told apart from "
                f"the answer.\nSet {_TEMPLATE_KEY} to another template."
            )

    def _check_template_for_tools(self) -> None:
        if not self.probes.shows_tools:
            raise UserError(
                f"The chat template ignores `tools`, so the model would never see them.\n{_REMEDY} that shows `tools`."
            )
        if not self.probes.shows_calls:
            raise UserError(f"The chat template drops or refuses `tool_calls`.\n{_REMEDY} that shows them.")
        if not self.probes.shows_results:
            raise UserError(
                f"The chat template drops messages with the role `tool`, so the model would never see a result.\n"
                f"{_REMEDY} that shows them."
            )
        contradicted = self._built_in or (self._requested in BUILT_IN_FORMATS and self._tokenizer_reads_sample())
        if self._requested not in (None, self._built_in) and contradicted:
            actual = f"in the format {self._built_in}" if self._built_in else "in another format"
            raise UserError(
                f"{FORMAT_KEY} is {self._requested}, but the chat template writes calls {actual}.\nLeave it unset."
            )
        if self.name is None:
            setting = f"{FORMAT_KEY} is {self._requested}. " if self._requested else ""
            raise UserError(
                f"{setting}The chat template writes tool calls in none of the formats {', '.join(BUILT_IN_FORMATS)}, "
                "and the tokenizer has no `response_template` that reads them.\n"
                "Add a `response_template` to the model's tokenizer_config.json, or set "
                f"{_TEMPLATE_KEY} to a template with one of those formats."
            )

    def parse(self, prompt: str, text: str, ending: str, tools: Tools) -> Parsed:
        """Reads the turn `text`, which follows `prompt`. Both are escaped, and the result is what an agent gets.

        `ending` is the token that ended the turn, or "" if it was cut short. This raises no error.
        """
        parsed = self._parse_escaped(prompt, text, ending, tools)
        visible = self.tokens.visible
        return Parsed(
            content=visible(parsed.content),
            reasoning=None if parsed.reasoning is None else visible(parsed.reasoning),
            calls=[Call(visible(call.name), map_strings(call.arguments, visible)) for call in parsed.calls],
            problems=parsed.problems,
        )

    def parse_ids(self, token_ids: list[int], tools: Tools) -> Parsed:
        """Reads a turn without its prompt. Calls are looked for even if `tools` has no schema."""
        text = self.tokens.decode(token_ids)
        ending = max((end for end in self.probes.turn_ends if text.endswith(end)), key=len, default="")
        return self.parse(self.probes.sample_call[0], text.removesuffix(ending), ending, tools or SAMPLE_TOOLS)

    def _parse_escaped(self, prompt: str, text: str, ending: str, tools: Tools) -> Parsed:
        """A `response_template` reads all of a turn or none. A built-in parser that fits takes what it cannot read."""
        problems = []
        if self._uses_tokenizer:
            end = ending if ending in self.probes.turn_ends else self.probes.answer_end
            try:
                parsed = parse_with_tokenizer(self.chat_tokenizer.tokenizer, prompt, text + end, tools)
                if parsed.calls and not ending:  # it would take half of a call's arguments for all of them
                    raise BadCall("the turn was cut off")
                tags = self.probes.thinking_tags
                if parsed.reasoning is None and tags and tags[1] in text:  # transformers leaves out an empty block
                    parsed = replace(parsed, reasoning="")
                if parsed.calls and tools:
                    return parsed
                if not parsed.calls and not self._built_in and (parsed.content or parsed.reasoning is not None):
                    return parsed
            except BadCall as error:
                problems = [str(error)] if tools else []
        parsed = self._parse_built_in(self._built_in, prompt, text, tools)
        return parsed if self._built_in else replace(parsed, problems=problems)

    def _parse_built_in(self, name: str | None, prompt: str, text: str, tools: Tools) -> Parsed:
        """Thinking is split off only if the template can show it again. Otherwise it is part of the content."""
        parser = _PARSERS[name] if name else no_calls
        if self.probes.thinking_tags is None:
            return parser(text, tools)
        opening, closing = self.probes.thinking_tags
        if not prompt[-200:].rstrip().endswith(opening):
            if not text.lstrip().startswith(opening):
                return parser(text, tools)
            text = text.lstrip().removeprefix(opening)
        reasoning, closed, answer = text.partition(closing)
        reasoning = reasoning.strip("\n") if closed else reasoning.lstrip("\n")
        return replace(parser(answer.lstrip("\n"), tools), reasoning=reasoning)

    @cached_property
    def _reads_answer(self) -> bool:
        return self.parse(*self._turn(*self.probes.sample_answer), tools=[]).content.strip() == SAMPLE_ANSWER

    def _turn(self, prompt: str, rest: str) -> tuple[str, str, str]:
        """Returns the prompt, the first turn of `rest`, and that turn's end token."""
        end = self.turn_end.search(rest)
        return (prompt, rest[: end.start()], end[0]) if end else (prompt, rest, "")

    def _reads_sample(self, name: str) -> bool:
        prompt, text, _ = self._turn(*self.probes.sample_call)
        return self._parse_built_in(name, prompt, text, SAMPLE_TOOLS).calls == [SAMPLE_CALL]

    def _tokenizer_reads_sample(self) -> bool:
        """A `response_template` is made for the model's own chat template, and may not fit a custom one."""
        tokenizer = self.chat_tokenizer.tokenizer
        if not getattr(tokenizer, "response_template", None):
            return False
        prompt, text, ending = self._turn(*self.probes.sample_call)
        try:
            return parse_with_tokenizer(tokenizer, prompt, text + ending, SAMPLE_TOOLS).calls == [SAMPLE_CALL]
        except BadCall:
            return False
