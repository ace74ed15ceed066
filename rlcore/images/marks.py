"""How an image stands in a message's text: as a mark such as `<image:5f1c0b7e9a2d4c36>`, from its file's digest.

So messages stay plain text for rewards, agents, logs and digests, and still say which image belongs where.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

SLOT = "<image>"  # where stored data wants the next image of its column
MARK = re.compile(r"(<image:[0-9a-f]{16}>)")
ROLES_WITH_IMAGES = ("user", "system", "developer")


def mark_of(digest: str) -> str:
    return f"<image:{digest[:16]}>"


def marks_in(messages: Iterable[Mapping[str, Any]]) -> list[str]:
    """The marks that stand for images, in order. One in an answer or in a tool's result is only text."""
    texts = (message["content"] for message in messages if message["role"] in ROLES_WITH_IMAGES)
    return [mark for text in texts for mark in MARK.findall(text)]


def with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    """The message as a chat template takes it. If it has images, its content is a list of parts."""
    if not isinstance(message.get("content"), str) or not marks_in([message]):
        return message
    pieces = filter(None, MARK.split(message["content"]))
    parts = [{"type": "image"} if MARK.fullmatch(piece) else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


def marks_in_cell(cell: Any) -> list[str]:
    """The marks in a row's image column, which holds one or a list. Any other column has none."""
    entries = cell if isinstance(cell, list) else [cell]
    return entries if all(isinstance(entry, str) and MARK.fullmatch(entry) for entry in entries) else []


def marks_in_columns(columns: Mapping[str, Any], names: Iterable[str]) -> list[str]:
    return [mark for name in names for mark in marks_in_cell(columns.get(name))]
