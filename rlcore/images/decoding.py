"""Turns an image's file into pixels. The driver and every worker do it here, so they all see the same picture."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from rlcore.errors import UserError, first_line

MOST_BYTES = 32 * 2**20
MOST_PIXELS = 64_000_000  # 192 MB as RGB
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow opens some others by starting a program


class BadImage(UserError):
    """An image cannot be used. The text says why, and follows a subject such as "image 2"."""


def decode_image(file: bytes) -> Image.Image:
    """Returns the upright RGB picture, with anything transparent on white. Of an animation it is the first frame."""
    check_file_size(len(file))
    with _as_bad_image():
        return _upright_rgb(Image.open(io.BytesIO(file), formats=FORMATS))


def encode_image(image: Image.Image) -> bytes:
    """A PNG file of a picture that is in memory. `decode_image` gives for it what it would for the picture's file."""
    file = io.BytesIO()
    with _as_bad_image():
        _upright_rgb(image).save(file, "PNG", compress_level=1)
    return file.getvalue()


@contextmanager
def _as_bad_image() -> Iterator[None]:
    try:
        yield
    except BadImage:
        raise
    except Image.DecompressionBombError as error:
        raise BadImage(f"has more pixels than the limit of {MOST_PIXELS:,}") from error
    except UnidentifiedImageError as error:
        raise BadImage(f"is damaged, or is in none of the formats {', '.join(FORMATS)}") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise BadImage(f"is damaged: {first_line(error)}") from error


def check_file_size(size: int) -> None:
    if size > MOST_BYTES:
        raise BadImage(f"has {size:,} bytes, and the limit is {MOST_BYTES // 2**20} MiB")


def _upright_rgb(image: Image.Image) -> Image.Image:
    if image.width * image.height > MOST_PIXELS:  # the header tells, so such an image is never decoded
        raise BadImage(f"has {image.width:,} x {image.height:,} pixels, and the limit is {MOST_PIXELS:,}")
    image = ImageOps.exif_transpose(image)
    if image.mode in ("I", "F"):
        raise BadImage("has 32-bit values, whose range is unknown. Save it with 8 or 16 bits a channel")
    if image.mode.startswith("I;16"):  # `convert` would clip the values at 255
        values = np.asarray(image)
        grey = (values >> 8).astype(np.uint8)
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    rgb.info.clear()  # so that nothing turns it a second time
    return rgb
