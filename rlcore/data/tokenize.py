"""From prompts to token ids, and from token ids to text."""

from collections.abc import Sequence
from typing import Any

from rlcore.data.errors import DataError, Place
from rlcore.data.messages import Messages
from rlcore.data.rows import Row
from rlcore.errors import UserError, first_line
from rlcore.images.marks import with_image_parts
from rlcore.images.placeholders import BadPlaceholders, Placeholders, truncated
from rlcore.images.sources import RowImage
from rlcore.settings.schema.data import DataSettings
from rlcore.settings.schema.roles import ModelSettings
from rlcore.types import Images


class ChatTokenizer:
    """A model's tokenizer, together with the run's chat template options and system prompt."""

    def __init__(self, tokenizer: Any, settings: DataSettings, model: ModelSettings | None = None) -> None:
        """`model` is needed only for images."""
        self.tokenizer = tokenizer
        self.placeholders: Placeholders | None = None  # from the first row with an image on
        self._model = model
        self._settings = settings
        self.system_message = {"role": "system", "content": settings.system_prompt} if settings.system_prompt else None
        self._template_options = settings.apply_chat_template_kwargs
        self._has_template = bool(tokenizer.chat_template or self._template_options.get("chat_template"))
        self._vocabulary = frozenset(tokenizer.get_vocab().values())
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        self._bos: list[int] = [tokenizer.bos_token_id] if adds_bos else []
        self._needs_parts = self._has_template and self._reads_only_parts()

    @property
    def template(self) -> str:
        """The source of the chat template, which is empty if there is none."""
        return self.template_for(None)

    def template_for(self, tools: list[dict[str, Any]] | None) -> str:
        """Some tokenizers have a second template, for conversations with tools."""
        if not self._has_template:
            return ""
        options = self._template_options
        return str(self.tokenizer.get_chat_template(options.get("chat_template"), tools or options.get("tools")))

    def expect_images(self, place: Place) -> Placeholders:
        """Makes this a run with images, since the row at `place` has one. Refuses a model that takes none."""
        if self.placeholders is None:
            from rlcore.images.processor import ImageProcessor  # transformers takes seconds to import
            from rlcore.pretrained import locate

            if not (self._model and self._model.path):
                raise DataError(f"{place} has an image, whose tokens depend on the model. Name the model's path.")
            try:
                processor = ImageProcessor(locate(self._model), self._settings.mm_processor_kwargs)
            except UserError as error:
                raise DataError(f"{place} has an image. {error}") from error
            if self._settings.image_patch_size not in (None, processor.patch_size):
                raise UserError(
                    f"data.image_patch_size is {self._settings.image_patch_size}, and the model's patches have "
                    f"{processor.patch_size} pixels a side. Leave the key out."
                )
            self.placeholders = Placeholders(processor, self.tokenizer)
            try:
                self.placeholders.check_text(self._settings.system_prompt or "")
            except BadPlaceholders as error:
                raise UserError(f"data.system_prompt: {error}") from None
        return self.placeholders

    def messages_for_template(self, row: Row) -> Messages | None:
        """Returns the row's messages after `data.system_prompt`, or None for a plain string that gets no template."""
        messages = row.prompt
        if row.images:
            self.expect_images(row.place)
        if isinstance(messages, str):
            if not (self.system_message and self._has_template):
                return None
            messages = [{"role": "user", "content": messages}]
        if not self._has_template:
            raise DataError(
                f"{row.place}: the prompt is a list of messages, but the model's tokenizer has no chat template.\n"
                "Use the model's instruct version, store the prompts as plain strings, "
                "or set actor_rollout_ref.model.custom_chat_template."
            )
        return self.with_system_prompt(messages)

    def with_system_prompt(self, messages: Messages) -> Messages:
        """Puts `data.system_prompt` before messages that have no system message of their own."""
        if self.system_message and messages[0]["role"] != "system":
            return [self.system_message, *messages]
        return messages

    def render(self, row: Row) -> str:
        """The text that the model continues. A plain string is taken as it is, unless there is a system prompt."""
        messages = self.messages_for_template(row)
        if messages is None:
            return f"{self.system_message['content']}\n\n{row.prompt}" if self.system_message else str(row.prompt)
        try:
            return self.render_messages(messages, row.tools)
        except Exception as error:  # a template is a program, and can raise anything
            raise DataError(f"{row.place}: the prompt is refused by the chat template: {first_line(error)}") from error

    def render_messages(self, messages: Messages, tools: list[dict[str, Any]] | None = None, **overrides: Any) -> str:
        """Applies the chat template with the run's options and `overrides`. Raises whatever the template raises."""
        options = self._template_options | overrides | {"tokenize": False}
        if tools:
            options["tools"] = tools
        if "add_generation_prompt" not in options:
            # A file may mix prompts that end in the start of an answer with prompts that end in a question.
            if messages[-1]["role"] != "assistant":
                options.pop("continue_final_message", None)
            options["add_generation_prompt"] = not options.get("continue_final_message")
        if self.placeholders:
            messages = list(map(with_image_parts, messages))
        return str(
            self.tokenizer.apply_chat_template(_in_parts(messages) if self._needs_parts else messages, **options)
        )

    def _reads_only_parts(self) -> bool:
        """Whether the template shows content only if it is a list of parts, as some vision-language models' do."""
        question = [{"role": "user", "content": "The-first-question"}]

        def is_shown(messages: Messages) -> bool:
            try:
                text = self.tokenizer.apply_chat_template(messages, **self._template_options | {"tokenize": False})
            except Exception:  # a template is a program, and can raise anything
                return False
            return "The-first-question" in text

        return not is_shown(question) and is_shown(_in_parts(question))

    def encode(self, rows: Sequence[Row]) -> list[list[int]]:
        """Tokenises each row's prompt. An image has one placeholder."""
        return [self.with_bos(ids) for ids in self.encode_texts([self.render(row) for row in rows])]

    def encode_with_images(self, rows: Sequence[Row]) -> list[tuple[list[int], Images]]:
        """Returns each prompt's tokens, with all those of its images, and the images at their places."""
        return [self.expand(ids, row.images, row.place) for ids, row in zip(self.encode(rows), rows, strict=True)]

    def expand(self, ids: list[int], images: Sequence[RowImage], place: Place) -> tuple[list[int], Images]:
        """`ids` has one placeholder for each of `images`, whose sizes are known."""
        if not images:
            return ids, ()
        placeholders = self.expect_images(place)
        try:
            return placeholders.expand(ids, placeholders.tokens_of(images))
        except BadPlaceholders as error:
            raise DataError(f"{place}: {error}") from None

    def encode_texts(self, texts: list[str]) -> list[list[int]]:
        """Tokenises each text as it is, with no BOS added."""
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return list(encoded["input_ids"])

    def with_bos(self, ids: list[int]) -> list[int]:
        """If the tokenizer adds a BOS, a prompt gets one, even if the template omits it."""
        return ids if ids[: len(self._bos)] == self._bos else self._bos + ids

    def truncate(self, ids: list[int], limit: int, side: str) -> list[int]:
        """Shortens `ids` to `limit` by removing tokens from the `left`, `right` or `middle`. A BOS is kept."""
        head = {"left": len(self._bos), "middle": max(limit // 2, len(self._bos)), "right": limit}[side]
        return ids[:head] + ids[len(ids) - (limit - head) :]

    def kept_positions(self, length: int, images: Images, limit: int, side: str) -> tuple[list[int], Images]:
        """What `truncate` leaves of a sequence, and where its images then are. Raises if they alone are too long."""
        return truncated(length, images, limit, lambda text, count: self.truncate(text, count, side))

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = True) -> str:
        """Decodes `ids`, skipping any that are beyond the vocabulary, from a padded output layer."""
        known = [token for token in ids if token in self._vocabulary]
        return str(self.tokenizer.decode(known, skip_special_tokens=skip_special_tokens))

    def end_of_turn_id(self) -> int | None:
        """The special token with which the chat template closes an assistant's turn, if it uses one."""
        answer = "The-last-answer"
        messages = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": answer}]
        try:
            text = self.render_messages(messages, add_generation_prompt=False, continue_final_message=False)
        except Exception:  # there is no template, or it refuses an answer
            return None
        _, found, ending = text.partition(answer)
        for token_id, token in self.tokenizer.added_tokens_decoder.items():
            if found and token.special and ending.lstrip().startswith(token.content):
                return int(token_id)
        return None

    def unused_template_options(self) -> list[str]:
        """Returns the `apply_chat_template_kwargs` that neither the chat template nor transformers reads."""
        if not self._has_template:
            return [name for name in self._template_options if name != "add_generation_prompt"]
        general = ("add_generation_prompt", "continue_final_message", "chat_template")
        return [name for name in self._template_options if name not in general and name not in self.template]


def _in_parts(messages: Messages) -> Messages:
    """Turns each content that is a string into a list with one text part."""
    return [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if isinstance(message.get("content"), str)
        else message
        for message in messages
    ]
