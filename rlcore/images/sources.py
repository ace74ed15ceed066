"""Gets an image's file from any of the forms in which data stores one. Nothing is downloaded."""

import base64
import binascii
import hashlib
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from rlcore.data.errors import brief
from rlcore.data.formats.columns import is_empty
from rlcore.images.decoding import BadImage, check_file_size
from rlcore.images.marks import mark_of
from rlcore.types import PromptImage

# The fields of a record or a content part that may hold the image. The first that is filled in counts.
SOURCE_FIELDS = ("bytes", "image", "image_url", "url", "base64", "path")
_RESIZING_FIELDS = ("max_pixels", "min_pixels", "resized_height", "resized_width")
_FILE_SCHEME = "file://"
_BASE64_STARTS = ("iVBORw0KGgo", "/9j/")  # of a PNG and of a JPEG file
_FORMS = "a path, bytes, a data: URL, or a record with one of them, such as {'bytes': ...}"


class RowImage(NamedTuple):
    """One of a row's images."""

    file: bytes  # empty while an `ImageStore` keeps it
    digest: str
    path: str | None = None  # if the data only names it
    size: tuple[int, int] = (0, 0)  # its upright width and height, once it has been decoded
    stored_at: tuple[int, int] = (0, 0)  # its offset and length in an `ImageStore`

    @property
    def mark(self) -> str:
        return mark_of(self.digest)

    @property
    def unplaced(self) -> PromptImage:
        """The image, for a use in which its place among the tokens does not count."""
        return PromptImage(self.file, self.digest, 0, 0)


def load_image(stored: Any, folder: Path) -> RowImage:
    """Reads the file, and does not decode it. A relative path counts from `folder`."""
    if isinstance(stored, dict):
        return load_image(_source_in(stored), folder)
    if isinstance(stored, bytes | bytearray) and stored:
        return _row_image(bytes(stored))
    if not isinstance(stored, str | Path) or is_empty(stored):
        raise BadImage(f"is {brief(stored)}. It must be {_FORMS}")
    text = str(stored).strip()
    if text[:5].lower() == "data:":
        return _row_image(_from_base64(text.partition(",")[2]))
    if "://" in text[:16] and not text.lower().startswith(_FILE_SCHEME):
        raise BadImage(f"is at {_host_of(text)}, and nothing is downloaded. Copy it here, and give its path")
    if text.startswith(_BASE64_STARTS) and not existing_path(text, folder):
        raise BadImage("is bare base64. Put `data:;base64,` before it, or store it as {'base64': ...}")
    path = str(_path_of(text, folder))
    return _row_image(read_image_file(path), path)


def existing_path(text: str, folder: Path) -> str | None:
    """The absolute path of the file that `text` names, if it names one."""
    path = _path_of(text.strip(), folder)
    return str(path) if _is_file(path) else None


def _path_of(text: str, folder: Path) -> Path:
    if text.lower().startswith(_FILE_SCHEME):
        text = text[len(_FILE_SCHEME) :].removeprefix("localhost")
        text = text if _is_file(folder / text) else unquote(text)  # verl's data does not quote the path
    return Path.home() / text[2:] if text.startswith("~/") else folder / text


def read_image_file(path: str) -> bytes:
    if not _is_file(Path(path)):  # reading a pipe or a device might never end
        raise BadImage(f"is missing: there is no file at {path[:300]}")
    try:
        check_file_size(Path(path).stat().st_size)
        return Path(path).read_bytes()
    except OSError as error:
        raise BadImage(f"cannot be read from {path}: {error.strerror}") from error


def _row_image(file: bytes, path: str | None = None) -> RowImage:
    check_file_size(len(file))
    return RowImage(file, hashlib.sha256(file).hexdigest(), path)


def _source_in(record: dict[str, Any]) -> Any:
    filled = {name: value for name, value in record.items() if not is_empty(value)}
    for name, value in filled.items():
        if name in _RESIZING_FIELDS or (name == "detail" and value not in ("auto", "high")):
            raise BadImage(
                f"has {name}={brief(value)}, and an image cannot have a size of its own. "
                "Resize its file, or set the size of all images in data.mm_processor_kwargs"
            )
        if name == "type" and value not in ("image", "image_url", "input_image"):
            raise BadImage(f"has the type {brief(value)}. Videos and audio are not supported")
    for name in SOURCE_FIELDS:
        if name in filled:
            return _from_base64(str(filled[name]).rpartition(",")[2]) if name == "base64" else filled[name]
    raise BadImage(f"is {brief(record)}. It must be {_FORMS}")


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except (binascii.Error, ValueError) as error:
        raise BadImage(f"is not valid base64: {error}") from error


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except (OSError, ValueError):  # the name is too long, or has a null character
        return False


def _host_of(url: str) -> str:
    """The rest of a URL may hold a password or a signature."""
    try:
        parts = urlsplit(url)
        return f"{parts.scheme}://{parts.hostname}"
    except ValueError:
        return "a URL"
