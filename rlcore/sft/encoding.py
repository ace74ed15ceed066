"""Tokenises a demonstration as the model meets it at inference, and marks the tokens that are trained on.

Each assistant turn follows exactly the prompt that the chat template gives for the messages before it. Where that
prompt extends the turn before, the two share a sequence. Where the template rewrites the history, as Qwen3's does with
earlier thinking, the turn starts a sequence of its own.
"""

import re
from collections.abc import Collection
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from rlcore.chat.format import ChatFormat
from rlcore.chat.messages import BadMessages
from rlcore.chat.parsing.response_template import REASONING_FIELDS
from rlcore.chat.tokens import Tokens, any_of
from rlcore.data.errors import DataError, brief
from rlcore.data.messages import Messages
from rlcore.data.rows import Row
from rlcore.data.template_check import TemplateCheck
from rlcore.data.tokenize import ChatTokenizer
from rlcore.errors import UserError
from rlcore.images.marks import marks_in
from rlcore.sft.formats import Demonstration
from rlcore.types import Images

_TEMPLATE_REMEDY = "or set model.custom_chat_template"
_OTHER_MASK_FIELDS = ("loss", "loss_mask", "train", "training")  # what other trainers call `weight`


class MaskedSequence(NamedTuple):
    ids: list[int]
    mask: list[bool]  # true where a token is trained on
    images: Images = ()


class Encoded(NamedTuple):
    sequences: list[MaskedSequence]
    has_unshown_text: bool = False  # the template leaves out an answer's reasoning, or its text beside a tool call


class DemonstrationEncoder:
    def __init__(self, chat_tokenizer: ChatTokenizer, stop_ids: Collection[int]) -> None:
        """`stop_ids` are the tokens that end the model's answers at inference."""
        self._chat_tokenizer = chat_tokenizer
        self._tokenizer = chat_tokenizer.tokenizer
        self._stop_ids = set(stop_ids)
        self._tokens = Tokens(chat_tokenizer)
        self._check_template = TemplateCheck(chat_tokenizer)
        self._started = datetime.now()
        if not stop_ids:
            raise UserError(
                "The model has no stop token, so it could not learn to end an answer. Give its tokenizer an EOS."
            )
        own_eos = self._tokenizer.eos_token_id
        self._eos: int = min(stop_ids) if own_eos is None else own_eos
        self.turn_end_ids: set[int] = set()  # the tokens that have ended the answers of the conversations so far

    def encode(self, demonstration: Demonstration) -> Encoded:
        prompt = demonstration.prompt
        completion = demonstration.completion
        if isinstance(prompt, str) and isinstance(completion, str):
            return Encoded([self._encode_text(demonstration, prompt, completion)])
        assert isinstance(prompt, list) and isinstance(completion, list)
        if demonstration.images:
            self._chat_tokenizer.expect_images(demonstration.place)
        try:
            return self._encode_conversation(demonstration, [*prompt, *completion], first_trained=len(prompt))
        except BadMessages as error:
            raise DataError(f"{demonstration.place}: {error}") from None

    @cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat(self._chat_tokenizer)

    @cached_property
    def _stop_token(self) -> re.Pattern[str]:
        """A pattern for the text of any token that ends a turn."""
        stop_ids = self._stop_ids | self._format.stop_ids
        return any_of(name for name, token_id in self._tokens.ids.items() if token_id in stop_ids)

    @cached_property
    def _structure_token(self) -> re.Pattern[str]:
        """A pattern for the text of the tokens that start a text, or open or close a turn."""
        ids = self._stop_ids | {self._tokenizer.bos_token_id, self._tokenizer.pad_token_id}
        template = self._chat_tokenizer.template + self._chat_tokenizer.template_for([{}])
        return any_of(name for token_id, name in self._tokens.hidden.items() if token_id in ids or name in template)

    def _without_stop_token(self, message: dict[str, Any]) -> dict[str, Any]:
        """Some data has the stop token after each answer already. It must not be trained twice, or as text."""
        content = message["content"].rstrip()
        if message["role"] == "assistant":
            for found in self._stop_token.finditer(content):
                if found.end() == len(content):
                    return message | {"content": content[: found.start()]}
        return message

    def _keeps_special_tokens(self, message: dict[str, Any]) -> bool:
        """An answer may teach a special token of the user's own. One that spells a turn's end is all plain text."""
        if message["role"] == "assistant":
            return not self._structure_token.search(message["content"])
        return message["role"] in ("system", "user")

    def _encode_text(self, demonstration: Demonstration, prompt: str, completion: str) -> MaskedSequence:
        if prompt:
            (given,) = self._chat_tokenizer.encode([_as_row(demonstration, prompt)])
            written = self._tokens.encode(completion, {}, after="")
        else:  # nothing predicts the first token
            ids = self._chat_tokenizer.with_bos(self._chat_tokenizer.encode_texts([completion])[0])
            given = ids[:1]
            written = ids[1:]
        if not given:
            raise DataError(f"{demonstration.place}: the text has no tokens. Remove the row or fill it in.")
        if self._stop_ids.isdisjoint(written[-1:]):
            written = [*written, self._eos]
        return MaskedSequence(given + written, [False] * len(given) + [True] * len(written))

    def _encode_conversation(self, demonstration: Demonstration, messages: Messages, first_trained: int) -> Encoded:
        opening = messages[: next((n for n, message in enumerate(messages) if message["role"] == "assistant"), None)]
        if opening:
            self._check_template(_as_row(demonstration, opening))
        messages = list(map(self._without_stop_token, messages))
        turns = [number for number in range(max(first_trained, 1), len(messages)) if _is_trained(messages[number])]
        if not turns:
            raise BadMessages("it has no assistant message to train on after its first message. Remove the row.")
        trusted = {message["content"] for message in messages if self._keeps_special_tokens(message)}

        def render(end: int, opens_turn: bool) -> str:
            own = {"add_generation_prompt": opens_turn, "continue_final_message": False}
            options = demonstration.template_options | own
            return self._format.renderer.render(messages[:end], demonstration.tools, trusted, self._started, options)

        sequences: list[MaskedSequence] = []
        image_counts: list[int] = []  # a sequence has the images of all the messages before its last turn
        has_unshown_text = False
        known: dict[str, list[int]] = {}
        earlier_text = ""  # of the last sequence
        earlier_stop = ""
        for number in turns:
            message = messages[number]
            prompt = render(number, opens_turn=True)
            for tool in demonstration.tools:
                if tool["function"]["name"] not in prompt:
                    raise BadMessages(f"the chat template leaves out its tools. Remove them, {_TEMPLATE_REMEDY}.")
            answer, stop = self._answer_after(prompt, render(number + 1, opens_turn=False), message)
            has_unshown_text |= not self._shows_all_of(message, prompt[-100:] + answer)
            if sequences and prompt.startswith(earlier_text):
                earlier = sequences.pop()
                image_counts.pop()
                given = self._tokens.encode(prompt[len(earlier_text) :], known, after=earlier_stop)
            else:
                earlier = MaskedSequence([], [])
                given = self._chat_tokenizer.with_bos(self._tokens.encode(prompt, known))
            written = [*self._tokens.encode(answer, known, after=""), self._tokenizer.convert_tokens_to_ids(stop)]
            self.turn_end_ids.add(written[-1])
            mask = earlier.mask + [False] * len(given) + [True] * len(written)
            sequences.append(MaskedSequence(earlier.ids + given + written, mask))
            image_counts.append(len(marks_in(messages[:number])))
            earlier_text = prompt + answer + stop
            earlier_stop = stop
        if demonstration.images:
            sequences = [self._with_images(demonstration, *each) for each in zip(sequences, image_counts, strict=True)]
        return Encoded(sequences, has_unshown_text)

    def _with_images(self, demonstration: Demonstration, sequence: MaskedSequence, count: int) -> MaskedSequence:
        """Puts in the tokens of the first `count` images, none of which is trained on."""
        ids, images = self._chat_tokenizer.expand(sequence.ids, demonstration.images[:count], demonstration.place)
        mask = list(sequence.mask)
        for image in images:
            mask[image.start : image.start + 1] = [False] * (image.end - image.start)
        return MaskedSequence(ids, mask, images)

    def _answer_after(self, prompt: str, with_answer: str, message: dict[str, Any]) -> tuple[str, str]:
        """What the model must write after `prompt` for the template to show `message`, and the token that ends it."""
        probes = self._format.probes
        end = probes.call_end if "tool_calls" in message else probes.answer_end
        stop = end if end in self._tokens.control else self._tokenizer.convert_ids_to_tokens(self._eos)
        if not with_answer.startswith(prompt):
            return self._answer_after_opened_thinking(prompt, message), stop
        answer = with_answer[len(prompt) :]
        if found := self._stop_token.search(answer):
            return answer[: found.start()], found[0]
        return answer.rstrip(), stop

    def _answer_after_opened_thinking(self, prompt: str, message: dict[str, Any]) -> str:
        """Templates such as DeepSeek-R1's open the thinking in the prompt, and leave it out of a finished answer."""
        reasoning = next(filter(None, map(message.get, REASONING_FIELDS)), None)
        content = message["content"].lstrip().removeprefix("<think>").lstrip("\n")
        if reasoning:
            content = f"{reasoning.strip()}\n</think>\n\n{content}"
        if not prompt.rstrip().endswith("<think>") or "</think>" not in content or "tool_calls" in message:
            raise BadMessages(
                f"at inference the chat template starts the answer with {brief(self._tokens.visible(prompt[-40:]))}, "
                f"and it writes {brief(message['content'])} in another way.\nIf it opens or closes a thinking "
                f"block, make the answer's reasoning and enable_thinking agree with it, {_TEMPLATE_REMEDY}."
            )
        return self._tokens.escape(content, "assistant") if self._structure_token.search(content) else content

    def _shows_all_of(self, message: dict[str, Any], answer: str) -> bool:
        """Refuses an answer that the template drops. Reasoning, or text beside a call, gives False instead."""
        shown = self._squeezed(answer)
        has_content = self._squeezed(message["content"]) in shown
        if not has_content and "tool_calls" not in message:
            raise BadMessages(
                f"the chat template leaves out part of the answer {brief(message['content'])}. "
                f"Reword it, {_TEMPLATE_REMEDY}."
            )
        return has_content and all(self._squeezed(message.get(field, "")) in shown for field in REASONING_FIELDS)

    def _squeezed(self, text: str) -> str:
        """Templates trim white space and move think tags, so texts are compared without those or special tokens."""
        unescaped = self._tokens.visible(text)
        plain = self._tokens.visible(unescaped)  # this removes the special tokens that were escaped as well
        return "".join(plain.replace("<think>", "").replace("</think>", "").split())


def _is_trained(message: dict[str, Any]) -> bool:
    """As in OpenAI's fine-tuning files, `weight: 0` marks an assistant message that is only context."""
    if message["role"] != "assistant":
        return False
    for name in _OTHER_MASK_FIELDS:
        if message.get(name) in (False, "false", "False", "0"):
            raise BadMessages(f"a message has {name}={message[name]}. To leave it out of the loss, give it weight=0.")
    weight = message.get("weight", 1)
    if weight not in (0, 1):
        raise BadMessages(f"a message's weight must be 0 or 1, and is {brief(weight)}.")
    if weight and not (message["content"].strip() or "tool_calls" in message):
        raise BadMessages("an assistant message is empty. Fill it in, or remove it.")
    return bool(weight)


def _as_row(demonstration: Demonstration, prompt: str | Messages) -> Row:
    return Row(demonstration.place, prompt, data_source="", ground_truth=None, extra_info={}, columns={})
