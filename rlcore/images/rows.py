"""Finds the images of one row of data, and puts their marks at their places in its messages."""

import re
from collections.abc import Container
from pathlib import Path
from typing import Any

from rlcore.data.errors import DataError, Place, brief
from rlcore.data.formats.cells import parse_cell
from rlcore.data.formats.columns import is_empty
from rlcore.images.decoding import BadImage
from rlcore.images.marks import MARK, ROLES_WITH_IMAGES, SLOT, marks_in
from rlcore.images.sources import SOURCE_FIELDS, RowImage, existing_path, load_image

IMAGE_PARTS = ("image", "image_url", "input_image")
_SAVED_LIST = re.compile(r"""\s*\[\s*["'{].*\]\s*""", re.DOTALL)


class RowImages:
    """Takes a row's image parts and its image column while its prompt is read. It is true if there are any."""

    def __init__(self, place: Place) -> None:
        self._place = place
        self._by_mark: dict[str, RowImage] = {}
        self._of_column: list[str] = []
        self._open_parts = 0  # those that wait for an image of the column
        self._filled_parts = 0
        self.cells: dict[str, str | list[str]] = {}  # the image column, with marks in the place of its images

    def __bool__(self) -> bool:
        return bool(self._by_mark or self._open_parts)

    def take_part(self, part: dict[str, Any]) -> str:
        """Returns the text that stands for a content part such as `{"type": "image"}`."""
        if not is_empty(part.get("text")):
            raise DataError(f"{self._place}: an image part has the text {brief(part['text'])}. Give it its own part.")
        if not all(is_empty(part.get(name)) for name in SOURCE_FIELDS):
            self._filled_parts += 1
            return self._load(part, f"image {self._filled_parts} in the prompt")
        for name, value in part.items():
            if name != "type" and not is_empty(value) and (name, value) != ("index", self._open_parts):
                raise DataError(
                    f"{self._place}: an image part has {name}={brief(value)}, which cannot be followed. "
                    "Such parts take the column's images in order, as they are. Remove the field."
                )
        self._open_parts += 1
        return SLOT

    def take_column(self, name: str, cell: Any) -> None:
        cell = _parsed(self._place, name, cell)
        entries = cell if isinstance(cell, list) else [cell]
        self._of_column = [
            self._load(entry, f"image {number} in the column {brief(name)}") for number, entry in enumerate(entries, 1)
        ]
        self.cells[name] = self._of_column if isinstance(cell, list) else self._of_column[0]

    def placed(self, messages: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], tuple[RowImage, ...]]:
        """Returns the messages with a mark for each image, and the images in the order of their marks.

        If the messages give the column's images no place, they open the first user message, as in TRL.
        """
        for message in messages:
            if message["role"] not in ROLES_WITH_IMAGES and (
                SLOT in message["content"] or MARK.search(message["content"])
            ):
                raise DataError(
                    f"{self._place} has an image in a message whose role is {brief(message['role'])}. "
                    "Images belong in user messages."
                )
        slots = sum(message["content"].count(SLOT) for message in messages)
        first = next((number for number, message in enumerate(messages) if message["role"] == "user"), None)
        messages = list(messages)
        if not slots and not self._filled_parts and first is not None:
            messages[first] = messages[first] | {"content": "".join(self._of_column) + messages[first]["content"]}
        elif slots != len(self._of_column):
            raise DataError(
                f"{self._place}: the prompt has a place for {slots} of the row's images, and the image column has "
                f"{len(self._of_column)}.\nEach {SLOT} in the text, and each image part with no image of its own, "
                "takes one. data.image_key names the column."
            )
        marks = iter(self._of_column)
        messages = [
            message | {"content": re.sub(SLOT, lambda _: next(marks), message["content"])} for message in messages
        ]
        for mark in marks_in(messages):
            if mark not in self._by_mark:
                raise DataError(f"{self._place}: the prompt has the mark {mark}, and the row has no such image.")
        return messages, tuple(self._by_mark[mark] for mark in marks_in(messages))

    def _load(self, stored: Any, subject: str) -> str:
        try:
            image = load_image(stored, _folder_of(self._place.file))
        except BadImage as error:
            raise DataError(f"{self._place}: {subject} {error}.") from None
        self._by_mark[image.mark] = image
        return image.mark


def moved_to(folder: Path, place: Place, record: dict[str, Any], image_columns: Container[str]) -> dict[str, Any]:
    """The record for a file in `folder`. If that is not its own file's, its images' relative paths become absolute."""
    own = _folder_of(place.file)

    def moved(value: Any, is_image: bool) -> Any:
        if isinstance(value, list):
            return [moved(entry, is_image) for entry in value]
        if isinstance(value, dict):
            is_image = is_image or value.get("type") in IMAGE_PARTS
            return {name: moved(entry, is_image and name in SOURCE_FIELDS) for name, entry in value.items()}
        return (is_image and isinstance(value, str) and existing_path(value, own)) or value

    if own == folder:
        return record
    return {
        name: moved(_parsed(place, name, cell), True) if name in image_columns else moved(cell, False)
        for name, cell in record.items()
    }


def _parsed(place: Place, column: str, cell: Any) -> Any:
    is_saved_list = isinstance(cell, str) and _SAVED_LIST.fullmatch(cell)  # as in a CSV file
    return parse_cell(cell, f"{place}, column {brief(column)}") if is_saved_list else cell


def _folder_of(data_file: str) -> Path:
    """The folder from which relative paths count. For data in memory or from the hub, it is the current one."""
    path = Path(data_file)
    if not path.is_absolute():
        return Path.cwd()
    return path if path.is_dir() else path.parent
