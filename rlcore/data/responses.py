"""From an engine's token ids to the response that a reward is given."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from rlcore.chat.tags import ANY_TAG, THINKING
from rlcore.data.tokenize import ChatTokenizer
from rlcore.turns import common_prefix_length
from rlcore.types import Episode, Response, ResponseDetails

# Tokenizers spell these in many ways: `<think>`, `[TOOL_CALLS]`, `<|tool_call|>`.
_TAG_FOR_REWARDS = re.compile(r"(?<![a-z])(?:think|thinking|answer|tools?)(?![a-z])", re.IGNORECASE)
_ASSISTANT_HEADER = re.compile(r"assistant(?:<\|\w+\|>|\W){0,8}\Z", re.IGNORECASE)
_PROMPT_END_TOKENS = 512  # how far back in a prompt an open thinking block is looked for


class ResponseReader:
    """Decodes completions. Think, answer and tool tags stay in the text, and other special tokens are left out."""

    def __init__(self, chat_tokenizer: ChatTokenizer, stop_ids: frozenset[int] = frozenset()) -> None:
        self._chat_tokenizer = chat_tokenizer
        self._tokenizer = chat_tokenizer.tokenizer
        added = self._tokenizer.added_tokens_decoder
        special_ids = {token_id for token_id, token in added.items() if token.special}
        special_ids.update(self._tokenizer.all_special_ids)
        special = {token_id: self._tokenizer.convert_ids_to_tokens(token_id) for token_id in special_ids}
        hidden = {token_id: name for token_id, name in special.items() if not _TAG_FOR_REWARDS.search(name)}
        self._hidden_tokens = list(hidden.values())
        # A padded output layer can also sample ids that the tokenizer lacks.
        self._shown_ids = frozenset(self._tokenizer.get_vocab().values()).difference(hidden)
        tag_ids = {token_id for token_id, token in added.items() if ANY_TAG.fullmatch(token.content)}
        self._dropped_stop_ids = stop_ids - tag_ids

    def read(self, episode: Episode) -> Response:
        """The response to grade. A stop string stays. A stop token goes, unless it is a tag such as `</answer>`."""
        task = episode.task
        last_row = episode.rows[-1]
        prompt_length = self._opening_length(episode)
        earlier_turns = last_row.prompt_ids[prompt_length:]
        response_ids = last_row.response_ids if episode.sampled_ids else []
        response = Response(
            text=self._text(earlier_turns + response_ids, episode),
            data_source=task.data_source,
            ground_truth=task.ground_truth,
            extra_info=task.extra_info,
            cut_off=episode.finish_reason != "stop",
            columns=task.columns,
            images=task.images,
            starts_in_thinking=self._ends_in_thinking(last_row.prompt_ids[:prompt_length]),
            details=ResponseDetails(
                token_ids=earlier_turns + response_ids,
                messages=_after_prompt(episode),
                environment=episode.agent.environment if episode.agent else None,
            ),
        )
        if episode.agent is None:
            return response
        start, end = _last_turn(last_row.loss_mask)
        last_turn = replace(
            response,
            text=self._text(response_ids[start:end], episode),
            extra_info={},
            columns={},
            images=(),
            details=None,
            starts_in_thinking=self._ends_in_thinking(last_row.prompt_ids + response_ids[:start]),
        )
        extra_info = {"messages": episode.agent.messages} | task.extra_info | {"num_turns": episode.num_turns}
        return replace(response, extra_info=extra_info | episode.agent.reward_info, last_turn=last_turn)

    def _opening_length(self, episode: Episode) -> int:
        """How many tokens of the last row came before the policy's first turn in that conversation.

        The last row has the conversation as the policy last saw it. That began with the shortest prompt that it still
        holds, which need not be the task's. A template may write the header of an earlier turn in another way.
        """
        last_prompt = episode.rows[-1].prompt_ids
        length = len(last_prompt)
        for row in episode.rows[:-1]:
            shared = common_prefix_length(row.prompt_ids, last_prompt)
            if len(row.prompt_ids) - shared <= self._header_length:
                length = min(length, shared)
        return length

    @cached_property
    def _header_length(self) -> int:
        """The number of tokens with which the chat template opens the assistant's turn."""
        question = [{"role": "user", "content": "A question"}]
        render = self._chat_tokenizer.render_messages
        try:
            texts = [render(question, add_generation_prompt=opens) for opens in (False, True)]
        except Exception:  # a verl agent loop may work with no template
            return 0
        closed, opened = self._chat_tokenizer.encode_texts(texts)
        return len(opened) - common_prefix_length(closed, opened)

    def _text(self, token_ids: list[int], episode: Episode) -> str:
        if episode.finish_reason == "stop" and not self._dropped_stop_ids.isdisjoint(token_ids[-1:]):
            token_ids = token_ids[:-1]
        return self._decode([token_id for token_id in token_ids if token_id in self._shown_ids])

    def _decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=False))

    def _ends_in_thinking(self, prompt_ids: list[int]) -> bool:
        """Whether the prompt opens a thinking block for the model to continue.

        The opening tag must end the prompt, or start an unfinished assistant turn. Anywhere else, the instructions
        only mention it.
        """
        text = self._decode(prompt_ids[-_PROMPT_END_TOKENS:])
        tags = list(ANY_TAG.finditer(text))
        if not tags or tags[-1][0] not in THINKING:
            return False
        before = text[: tags[-1].start()]
        after = text[tags[-1].end() :]
        if not after.strip():
            return True
        return bool(_ASSISTANT_HEADER.search(before)) and not any(token in after for token in self._hidden_tokens)


def _after_prompt(episode: Episode) -> list[dict[str, Any]] | None:
    """An agent's conversation from the policy's first message on. The prompt may have assistant messages of its own."""
    messages = episode.agent.messages if episode.agent else []
    answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
    if not answers:
        return None
    in_prompt = sum(message["role"] == "assistant" for message in episode.task.messages)
    return messages[answers[min(in_prompt, len(answers) - 1)] :]


def _last_turn(loss_mask: list[bool]) -> tuple[int, int]:
    """Returns the start and the end of the last run of sampled tokens."""
    end = len(loss_mask)
    while end and not loss_mask[end - 1]:
        end -= 1
    start = end
    while start and loss_mask[start - 1]:
        start -= 1
    return start, end
