"""From prompts to token ids, and from token ids to text."""

from collections.abc import Sequence
from typing import Any

from rlcore.data.rows import Row
from rlcore.errors import UserError, first_line
from rlcore.settings.schema.data import DataSettings


class Codec:
    """A model's tokenizer, as a run uses it."""

    def __init__(self, tokenizer: Any, settings: DataSettings) -> None:
        self.tokenizer = tokenizer
        self._system = settings.system_prompt
        self._template_options = {"add_generation_prompt": True, **settings.apply_chat_template_kwargs}
        self._has_template = bool(tokenizer.chat_template or self._template_options.get("chat_template"))
        self._vocabulary = frozenset(tokenizer.get_vocab().values())
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._bos: list[int] = [tokenizer.bos_token_id] if adds_bos else []

    def render(self, row: Row) -> str:
        """The text that the model continues. A plain string is taken as it is, unless there is a system prompt."""
        messages = row.prompt
        if isinstance(messages, str):
            if not (self._system and self._has_template):
                return f"{self._system}\n\n{messages}" if self._system else messages
            messages = [{"role": "user", "content": messages}]
        if not self._has_template:
            raise UserError(
                f"{row.place}: the prompt is a list of messages, but the model's tokenizer has no chat template.\n"
                "Use the model's instruct version, store the prompts as plain strings, "
                "or set actor_rollout_ref.model.custom_chat_template."
            )
        for role in (message["role"] for message in messages):
            if role != (meant := role.lower().strip(" .:")) and meant in ("system", "user", "assistant"):
                raise UserError(f"{row.place}: a template would take the role {role!r} as it is. Write {meant!r}.")
        if self._system and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": self._system}, *messages]
        try:
            return str(self.tokenizer.apply_chat_template(messages, **self._template_options | {"tokenize": False}))
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"{row.place}: the prompt is refused by the chat template: {first_line(error)}") from error

    def encode(self, rows: Sequence[Row]) -> list[list[int]]:
        """Each starts with one BOS if the tokenizer adds one, whether or not a template wrote it."""
        texts = [self.render(row) for row in rows]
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

    def unused_template_options(self) -> list[str]:
        """Those that neither the chat template nor transformers has a use for."""
        if not self._has_template:
            return [name for name in self._template_options if name != "add_generation_prompt"]
        template = self.tokenizer.get_chat_template(self._template_options.get("chat_template"))
        general = ("add_generation_prompt", "continue_final_message", "chat_template")
        return [name for name in self._template_options if name not in general and name not in template]
