"""What the endpoint needs of an episode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlcore.types import FinishReason

Message = dict[str, Any]  # in OpenAI's form


class TokenLimitReached(Exception):
    """The episode has no room for another turn."""


@dataclass(frozen=True)
class ChatTurn:
    message: Message  # the assistant's: `role` and `content`, and any `reasoning_content` and `tool_calls`
    malformed_calls: list[str]  # for each call that could not be parsed, what to tell the model
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int


class Chat(Protocol):
    async def __call__(
        self, messages: list[Message], tools: list[dict[str, Any]] | None, max_tokens: int | None, stop: Sequence[str]
    ) -> ChatTurn:
        """Samples and records one turn. A turn that is cancelled is not recorded.

        Raises `ValueError` for arguments that cannot be used, and `TokenLimitReached`.
        """
