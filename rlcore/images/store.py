"""Checks the images of a data set as it is read, and keeps them out of the driver's memory."""

import hashlib
import logging
import os
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeVar

from rlcore.data.errors import DataError, Place
from rlcore.data.store import TemporaryFile
from rlcore.images.decoding import BadImage, decode_image
from rlcore.images.sources import RowImage, read_image_file

logger = logging.getLogger(__name__)

_MOST_THREADS = 8
_PROGRESS_SECONDS = 30

AnyRow = TypeVar("AnyRow", bound=Any)  # a named tuple with `place` and `images`


def with_image_sizes(rows: Iterable[AnyRow]) -> Iterator[AnyRow]:
    """Decodes every image in full, since a truncated file has a sound header. A few rows are decoded at a time."""
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    waiting: deque[Future[AnyRow]] = deque()
    next_report = time.monotonic() + _PROGRESS_SECONDS
    with ThreadPoolExecutor(threads, thread_name_prefix="images") as pool:
        for number, row in enumerate(rows):
            if not (row.images or waiting):
                yield row
                continue
            waiting.append(pool.submit(_with_sizes, row))
            while waiting and (len(waiting) > 2 * threads or waiting[0].done()):
                yield waiting.popleft().result()
            if time.monotonic() > next_report:
                logger.info(f"Checked the images of {number:,} rows.")
                next_report = time.monotonic() + _PROGRESS_SECONDS
        while waiting:
            yield waiting.popleft().result()


def _with_sizes(row: AnyRow) -> AnyRow:
    images = []
    for number, image in enumerate(row.images, 1):
        try:
            images.append(image._replace(size=decode_image(image.file).size))
        except BadImage as error:
            path = f", {image.path}," if image.path else ""
            raise DataError(f"{row.place}: image {number}{path} {error}. Replace it, or remove the row.") from None
    return row._replace(images=tuple(images))


class ImageStore:
    """An image that the data names by a path stays there. One that the data embeds goes to a temporary file."""

    @cached_property
    def _file(self) -> TemporaryFile:
        return TemporaryFile()

    def put(self, images: tuple[RowImage, ...]) -> tuple[RowImage, ...]:
        """Returns the images without their files."""
        return tuple(
            image._replace(
                file=b"", stored_at=(0, 0) if image.path else (self._file.append(image.file), len(image.file))
            )
            for image in images
        )

    def read(self, image: RowImage, place: Place) -> bytes:
        """The file of an image from `put`. It must still be the one that was checked and counted."""
        if not image.path:
            return self._file.read(*image.stored_at)
        try:
            file = read_image_file(image.path)
            if hashlib.sha256(file).hexdigest() != image.digest:
                raise BadImage(f"has changed since the data was read: {image.path}")
        except BadImage as error:
            raise DataError(f"{place}: an image {error}. Restore it, and start the run again.") from None
        return file
