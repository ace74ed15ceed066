"""The policy as one attempt at an episode of several turns sees it: with a token budget, a clock and a chat."""

import asyncio
import json
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from rlcore.chat.conversation import Conversation
from rlcore.chat.format import ChatFormat
from rlcore.chat.messages import BadMessages, normalise_messages
from rlcore.errors import UserError
from rlcore.images.marks import mark_of, marks_in
from rlcore.images.placeholders import BadPlaceholders
from rlcore.types import Completion, Images
from trainer.agents.token_budget import TokenBudget
from trainer.endpoint.interface import ChatTurn, Message, TokenLimitReached
from trainer.rollout.client import EpisodeClient

_MESSAGE_FIELDS = ("role", "content", "reasoning_content", "thinking", "name", "tool_calls", "tool_call_id")


class Policy:
    """Use it on the collector's event loop alone."""

    def __init__(
        self,
        client: EpisodeClient,
        chat_format: ChatFormat,
        budget: TokenBudget,
        prompt: list[Message],
        vocabulary_size: int,
    ) -> None:
        """`prompt` has the task's messages."""
        self._client = client
        self.sampling = client.sampling
        self.messages: list[Message] = []  # the conversation as of the chat turn that was asked for last
        self.calls = 0  # the tool calls that the policy has written
        self.malformed_calls = 0  # further ones, which could not be parsed
        self.is_out_of_tokens = False
        self.last_turn_used_all_room = False
        self.fatal_error: Exception | None = None  # it ends the run, whatever the user's code makes of it
        self._chat_format = chat_format
        self._placeholders = chat_format.chat_tokenizer.placeholders
        self._conversation = Conversation(chat_format, prompt)
        self._budget = budget
        self._vocabulary_size = vocabulary_size
        self._queue = asyncio.Lock()  # of the turns that wait for room
        self._turn_ended = asyncio.Event()
        self._refusals = 0
        self._chat_numbers = count()
        self._latest_chat = -1  # the number of the turn that `messages` ends in
        self._turns_in_flight = 0
        self._waited = 0.0
        self._waiting_since = 0.0

    @property
    def seconds_waited(self) -> float:
        """The time so far in which at least one turn was with an engine."""
        return self._waited + (time.monotonic() - self._waiting_since if self._turns_in_flight else 0)

    async def generate(
        self,
        prompt_ids: list[int],
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        stop_ids: Collection[int] = (),
        images: Images = (),
    ) -> Completion:
        """Samples one turn after `prompt_ids`.

        Raises `TokenLimitReached` if there is no room for a token, and `ValueError` for a bad argument.
        """
        if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
            raise ValueError(f"max_tokens must be a whole number of 1 or more, and is {max_tokens!r:.60}.")
        if not prompt_ids or min(prompt_ids) < 0 or max(prompt_ids) >= self._vocabulary_size:
            raise ValueError(f"A prompt must have one token or more, with ids below {self._vocabulary_size:,}.")
        if self._placeholders and not images:
            self._placeholders.expand(prompt_ids, [])  # it refuses a placeholder
        if not all(0 <= token < self._vocabulary_size for token in stop_ids):
            raise ValueError(f"stop_token_ids must be from 0 to {self._vocabulary_size - 1:,}.")
        try:
            sampling = replace(
                self.sampling,
                stop_ids=self.sampling.stop_ids.union(self._chat_format.stop_ids, stop_ids),
                stop=tuple(dict.fromkeys([*self.sampling.stop, *stop])),
            )
        except UserError as error:
            raise ValueError(str(error)) from None
        with self._waiting():
            room = await self._wait_for_room(prompt_ids, max_tokens)
            sampling = replace(sampling, max_tokens=min(max_tokens or room, room))
            refusals = self._refusals
            try:
                with self._budget.reserve(prompt_ids, sampling.max_tokens):
                    completion = await self._client.generate(prompt_ids, sampling, images)
            except Exception as error:
                self.fatal_error = error
                raise
            finally:
                self._turn_ended.set()
        self._budget.spend(prompt_ids, completion.token_ids)
        if self._refusals == refusals:  # the agent has got past any earlier one, as by shortening its context
            self.is_out_of_tokens = False
        self.last_turn_used_all_room = completion.finish_reason == "length" and sampling.max_tokens == room
        return completion

    async def _wait_for_room(self, prompt_ids: list[int], max_tokens: int | None) -> int:
        """Returns the most tokens that the turn may have, once the turns under way cannot use them up.

        So turns that overlap get the tokens that they would get one after another, whichever of them ends first.
        """
        async with self._queue:
            while (room := self._budget.room(prompt_ids)) > 0:
                if self._budget.fits_beside_reserved(prompt_ids, min(max_tokens or room, room)):
                    return room
                self._turn_ended.clear()
                await self._turn_ended.wait()
        self._refusals += 1
        self.is_out_of_tokens = True
        raise TokenLimitReached(
            f"A context of {len(prompt_ids):,} tokens leaves the episode no room for another turn. "
            "data.max_prompt_length and data.max_response_length set its limits."
        )

    async def chat(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> ChatTurn:
        """Samples the assistant's next message. Earlier turns keep the tokens that were sampled for them."""
        try:
            prompt_ids = self._conversation.prompt_ids(messages, tools)
        except UserError as error:  # the chat template cannot do tools, so no episode will work
            self.fatal_error = error
            raise
        number = next(self._chat_numbers)
        expanded_ids, images = self._with_images(prompt_ids, messages)
        completion = await self.generate(expanded_ids, max_tokens, stop, images=images)
        reply = self._conversation.add_reply(
            messages, tools, prompt_ids, completion.token_ids, completion.finish_reason, stop
        )
        if number > self._latest_chat:
            self._latest_chat = number
            self.messages = _plain_copy([*messages, reply.message])
        self.calls += len(reply.message.get("tool_calls") or ())
        self.malformed_calls += len(reply.malformed)
        return ChatTurn(
            message=reply.message,
            malformed_calls=reply.malformed,
            finish_reason=completion.finish_reason,
            prompt_tokens=len(expanded_ids),
            completion_tokens=len(completion.token_ids),
        )

    def _with_images(self, prompt_ids: list[int], messages: list[Message]) -> tuple[list[int], Images]:
        """The conversation has one placeholder for each mark in `messages`. The model gets all the image's tokens."""
        if self._placeholders is None:
            return prompt_ids, ()
        task = self._client.task
        own = {mark_of(image.digest): (image, task.prompt_ids[image.start : image.end]) for image in task.images}
        marks = marks_in(normalise_messages(messages))
        if unknown := set(marks) - own.keys():
            raise BadMessages(f"The messages have the mark {min(unknown)}, and the task has no such image.")
        if len(marks) > len(task.images):  # the engines have room for as many as the data's prompts have
            raise BadMessages(f"The messages show {len(marks)} images, and may show as many as the task has.")
        try:
            return self._placeholders.expand(prompt_ids, [own[mark] for mark in marks])
        except BadPlaceholders as error:
            raise BadMessages(f"In these messages, {error}") from None

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        if not self._turns_in_flight:
            self._waiting_since = time.monotonic()
        self._turns_in_flight += 1
        try:
            yield
        finally:
            self._turns_in_flight -= 1
            if not self._turns_in_flight:
                self._waited += time.monotonic() - self._waiting_since


def _plain_copy(messages: list[Message]) -> list[Message]:
    """The messages as JSON values, which any reward process and file can take. An agent's own fields are left out."""
    normalised = normalise_messages(messages)
    known = [{name: value for name, value in message.items() if name in _MESSAGE_FIELDS} for message in normalised]
    return list(json.loads(json.dumps(known)))
