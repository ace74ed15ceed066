"""From prompts to token ids, and from token ids to text."""

import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from rlcore.errors import first_line

_SERIALISED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class BadPrompt(ValueError):
    """Completes the sentence "The prompt ..."."""


class Codec:
    """A model's tokenizer, as a run uses it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._vocabulary = frozenset(tokenizer.get_vocab().values())
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._bos: list[int] = [tokenizer.bos_token_id] if adds_bos else []

    def render(self, prompt: Any) -> str:
        """The text that the model continues. A plain string is taken as it is."""
        if not prompt:
            raise BadPrompt("is empty. Remove the row or fill it in.")
        if isinstance(prompt, str):
            if _SERIALISED_MESSAGES.match(prompt):
                raise BadPrompt(
                    "is a list of messages that was saved as text. Store it as a list, as json.loads gives it."
                )
            return prompt
        if not isinstance(prompt, list) or not all(map(_is_message, prompt)):
            raise BadPrompt("must be a string, or a list of messages whose role and content are strings.")
        if self.tokenizer.chat_template is None:
            raise BadPrompt(
                "is a list of messages, but the model's tokenizer has no chat template. "
                "Use the model's instruct version, or store the prompts as plain strings."
            )
        # Parquet gives every message all the fields that any has, and templates take a null for a value.
        messages = [{key: value for key, value in m.items() if value is not None} for m in prompt]
        try:
            return str(self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except (TemplateError, TypeError) as error:
            raise BadPrompt(f"is refused by the model's chat template: {first_line(error)}") from error

    def encode(self, texts: list[str]) -> list[list[int]]:
        """Each starts with one BOS if the tokenizer adds one, whether or not a template wrote it."""
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [ids if ids[: len(self._bos)] == self._bos else self._bos + ids for ids in encoded["input_ids"]]

    def truncate(self, ids: list[int], limit: int, side: str) -> list[int]:
        """Cuts tokens from the `left`, `right` or `middle`. A BOS stays."""
        head = {"left": len(self._bos), "middle": max(limit // 2, len(self._bos)), "right": limit}[side]
        return ids[:head] + ids[len(ids) - (limit - head) :]

    def decode(self, ids: Sequence[int]) -> str:
        """Leaves out special tokens, and the ids that a padded output layer has and the tokenizer lacks."""
        known = [token for token in ids if token in self._vocabulary]
        return str(self.tokenizer.decode(known, skip_special_tokens=True))


def _is_message(message: Any) -> bool:
    return isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
