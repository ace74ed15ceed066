"""Brings a stored prompt into one form: a plain string, or a list of messages with a role and text content."""

import re
from typing import Any

from rlcore.data.errors import DataError, Place, brief
from rlcore.data.formats.columns import is_empty
from rlcore.images.rows import IMAGE_PARTS, RowImages

MAX_PROMPT_CHARACTERS = 10_000_000
IMAGE_NAMES = ("image", "images", "image_url", "image_urls", "image_path", "image_paths", "multi_modal_data")
VIDEO_AND_AUDIO_NAMES = ("video", "videos", "video_url", "video_path", "audio", "audios", "audio_url", "audio_path")
_MEDIA_NAMES = (*IMAGE_NAMES, *VIDEO_AND_AUDIO_NAMES)
NO_VIDEO_OR_AUDIO = "videos and audio are not supported"
# Text that is a list of messages, in JSON or Python's notation.
SAVED_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](?:role|content)["']\s*:"""
    r"""|\s*\[\s*\{(?=.*\}\s*\]\s*$).*?["'](?i:role|from)["']\s*:\s*["'](?i:user|human)["']""",
    re.DOTALL,
)
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}
_FIELDS = {"role": "role", "content": "content", "from": "role", "value": "content"}  # the last two are ShareGPT's
_USUAL_ROLES = frozenset(_ROLES.values())
_WRONG_TYPE = "must be a string, or a list of messages that each have a role and content"

Messages = list[dict[str, Any]]


def normalise_prompt(place: Place, stored: Any, images: RowImages) -> str | Messages:
    """Refuses a prompt that is empty or too long. `images` takes its image parts, and gives the text for each."""
    prompt = "" if stored is None else stored
    if isinstance(prompt, list):
        prompt = [_normalise_message(place, message, images) for message in prompt]
        text = "".join([message["content"] for message in prompt])
    elif not isinstance(prompt, str):
        raise _bad_prompt(place, f"{_WRONG_TYPE}.")
    elif SAVED_MESSAGES.match(prompt):
        raise _bad_prompt(place, "is a list of messages saved as text. Store it as a list, or in a CSV cell as JSON.")
    else:
        text = prompt
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise _bad_prompt(place, f"holds {text[error.start]!a}, which is half of a character. Remove it.") from None
    if not text or text.isspace():
        raise _bad_prompt(place, "is empty. Remove the row or fill it in.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise _bad_prompt(place, f"has over {MAX_PROMPT_CHARACTERS:,} characters. Remove the row.")
    return prompt


def as_messages(prompt: str | Messages) -> Messages:
    """A plain string becomes one user message."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _normalise_message(place: Place, stored: Any, images: RowImages) -> dict[str, Any]:
    if not isinstance(stored, dict):
        raise _bad_prompt(place, f"{_WRONG_TYPE}.")
    role = stored.get("role")
    if len(stored) == 2 and type(role) is str and role in _USUAL_ROLES and type(stored.get("content")) is str:
        return stored

    # Parquet gives every message all the fields that any has, and templates would take a null for a value.
    message = {name: value for name, value in stored.items() if value is not None}
    for name in list(message):
        standard = _FIELDS.get(str(name).lower())
        if standard and standard not in message:
            message[standard] = message.pop(name)
    for name in _MEDIA_NAMES:
        if not is_empty(message.get(name)):
            reason = "images belong in content parts or a column" if name in IMAGE_NAMES else NO_VIDEO_OR_AUDIO
            raise _bad_prompt(place, f"has a message with the field {name!r}, and {reason}.")
    if message.get("tool_calls"):
        message.setdefault("content", "")
    role = message.get("role")
    content = message.get("content")
    if isinstance(content, list):
        content = "".join(_text_of_part(place, part, images) for part in content)
    if not isinstance(role, str) or not isinstance(content, str):
        raise _bad_prompt(place, f"{_WRONG_TYPE}, and has {brief(stored)}.")
    return message | {"role": _ROLES.get(role.lower().strip(" .:"), role), "content": content}


def _text_of_part(place: Place, part: Any, images: RowImages) -> str:
    """Takes one part of a content list in OpenAI's form, such as `{"type": "text", "text": "Hello"}`."""
    if isinstance(part, str):
        return part
    if isinstance(part, dict) and part.get("type") in IMAGE_PARTS:
        return images.take_part(part)
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        has_media = not all(is_empty(part.get(name)) for name in _MEDIA_NAMES)
        if part.get("type") in (None, "text", "input_text", "output_text") and not has_media:
            return str(part["text"])
    raise _bad_prompt(
        place, f"has the content part {brief(part)}. A part is a text or an image, and {NO_VIDEO_OR_AUDIO}."
    )


def _bad_prompt(place: Place, problem: str) -> DataError:
    return DataError(f"{place}: the prompt {problem}")
