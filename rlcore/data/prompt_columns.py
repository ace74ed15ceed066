"""Columns beside the prompt that say what the model should get. Each is used or refused, and never ignored."""

from typing import Any

from rlcore.data.errors import DataError, Place, brief
from rlcore.data.formats.columns import is_empty
from rlcore.data.messages import (
    IMAGE_NAMES,
    NO_VIDEO_OR_AUDIO,
    VIDEO_AND_AUDIO_NAMES,
    Messages,
    as_messages,
    normalise_prompt,
)
from rlcore.images.rows import RowImages
from rlcore.settings.schema.data import DataSettings

SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
# These choose or configure a row's agent, and a run checks them against the agents and tools that it has.
AGENT_COLUMNS = ("agent_name", "tools", "tools_kwargs", "interaction_kwargs", "tool_selection")
_OTHER_IMAGES = "images are read only from `image`, `images` and the column that data.image_key names"
_SENTENCE_ENDS = (".", "!", "?", ":", "\u3002", "\uff01")
_RENAME = "If the model does not need it, remove or rename it."


class PromptColumns:
    """Reads a row's prompt together with the columns that bear on it."""

    def __init__(self, settings: DataSettings) -> None:
        self.image_columns = frozenset(filter(None, ["image", "images", settings.image_key]))
        others = (*VIDEO_AND_AUDIO_NAMES, settings.video_key, settings.audio_key)
        self._reasons = dict.fromkeys([*IMAGE_NAMES, *self.image_columns], _OTHER_IMAGES)
        self._reasons |= dict.fromkeys(filter(None, others), NO_VIDEO_OR_AUDIO)
        self._reasons["chat_template_kwargs"] = "only data.apply_chat_template_kwargs reaches the chat template"
        self.names = (*self._reasons, *SYSTEM_COLUMNS, *AGENT_COLUMNS)
        self._name_set = frozenset([*self._reasons, *SYSTEM_COLUMNS])

    def read_prompt(
        self, place: Place, record: dict[str, Any], prompt_column: str, images: RowImages
    ) -> str | Messages:
        """Returns the normalised prompt, after the row's system message if a column has one.

        `images` takes the row's images, and has yet to place them.
        """
        prompt = normalise_prompt(place, record[prompt_column], images)
        for name, value in record.items():
            if is_stored_media(value) and name not in self.image_columns:
                reason = self._reasons.get(name, f"{_OTHER_IMAGES}, and {NO_VIDEO_OR_AUDIO}")
                raise DataError(
                    f"{place} has a media file in the column {brief(name)}, but {reason}.\n"
                    "If the model does not need it, remove the column."
                )
        if self._name_set.isdisjoint(record):
            return prompt
        filled = {
            name: value
            for name, value in record.items()
            if name in self._name_set and name != prompt_column and not is_empty(value)
        }
        with_images = [name for name in filled if name in self.image_columns]
        if len(with_images) > 1:  # before either is read, since one often holds paths that lead nowhere
            raise DataError(
                f"{place} has images in the columns {brief(with_images[0])} and {brief(with_images[1])}. "
                "Put them in one list, or remove or rename a column that the model does not need."
            )
        for name, value in filled.items():
            if name in SYSTEM_COLUMNS:
                prompt = _with_system_message(place, prompt, name, value)
            elif name in self.image_columns:
                images.take_column(name, value)
            else:
                raise DataError(
                    f"{place} has {brief(value)} in the column {brief(name)}, but {self._reasons[name]}.\n{_RENAME}"
                )
        return prompt


def is_stored_media(value: Any) -> bool:
    """Whether it is an image or a sound, or a list of them, as the `datasets` library stores one."""
    first = value[0] if type(value) is list and value else value
    return type(first) is dict and first.keys() == {"bytes", "path"} and any(first.values())


def _with_system_message(place: Place, prompt: str | Messages, column: str, text: Any) -> str | Messages:
    messages = as_messages(prompt)
    if isinstance(text, str) and any(text.strip() in message["content"] for message in messages):
        return prompt  # the prompt was built from this column already
    # A column named `system` may also be a label, such as "Linux" or "nervous system".
    if not isinstance(text, str) or (column == "system" and not _is_sentence(text)):
        raise DataError(
            f"{place} has {brief(text)} in the column {column!r}, which may or may not be a system message.\n"
            f"If it is one, store it as text in a column 'system_prompt'. {_RENAME}"
        )
    if messages[0]["role"] == "system":
        raise DataError(
            f"{place} has one system message in its prompt and another in the column {column!r}. Remove one of them."
        )
    return normalise_prompt(place, [{"role": "system", "content": text}, *messages], RowImages(place))


def _is_sentence(text: str) -> bool:
    return len(text.split()) > 3 or text.rstrip().endswith(_SENTENCE_ENDS)
