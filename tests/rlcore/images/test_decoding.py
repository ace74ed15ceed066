import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rlcore.images.decoding import FORMATS, MOST_BYTES, BadImage, decode_image, encode_image
from tests.support.modeling.image_models import picture


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def test_a_photograph_is_turned_upright_once():
    stored = np.arange(18, dtype=np.uint8).reshape(2, 3, 3)
    exif = Image.Exif()
    exif[0x0112] = 6  # the viewer must turn it clockwise
    file = saved(Image.fromarray(stored), exif=exif)
    for upright in (decode_image(file), decode_image(encode_image(Image.open(io.BytesIO(file))))):
        assert np.array_equal(upright, np.rot90(stored, -1))
        assert not upright.getexif()


def palette_with_transparency():
    image = Image.new("P", (1, 1), 1)
    image.putpalette([9, 9, 9, 200, 0, 0])
    return saved(image, transparency=1)


@pytest.mark.parametrize(
    ("file", "colour"),
    [
        (saved(Image.new("RGBA", (1, 1), (0, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("RGBA", (1, 1), (255, 0, 0, 51))), (255, 204, 204)),
        (saved(Image.new("LA", (1, 1), (0, 0))), (255, 255, 255)),
        (palette_with_transparency(), (255, 255, 255)),
        (saved(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
        (saved(Image.fromarray(np.array([[0x8000]], dtype=np.uint16))), (128, 128, 128)),
        (saved(Image.new("1", (1, 1), 1)), (255, 255, 255)),
    ],
    ids=["clear", "see-through", "grey and clear", "palette", "CMYK", "16 bits", "1 bit"],
)
def test_every_mode_becomes_rgb(file, colour):
    image = decode_image(file)
    assert image.mode == "RGB" and image.getpixel((0, 0)) == colour


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read_and_refused_when_truncated(format):
    file = saved(decode_image(picture(0, 64, 48)), format)
    assert decode_image(file).size == (64, 48)
    with pytest.raises(BadImage, match="damaged"):
        decode_image(file[: len(file) * 2 // 3])


def claiming_size(width, height):
    file = picture(0)
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "none of the formats"),
        (saved(Image.new("RGB", (1, 1)), "EPS"), "none of the formats"),
        (saved(Image.new("F", (1, 1)), "TIFF"), "32-bit"),
        (claiming_size(9000, 9000), "9,000 x 9,000 pixels"),
        (claiming_size(90000, 90000), "more pixels than the limit"),
    ],
    ids=["empty", "PostScript", "floats", "large", "huge"],
)
def test_what_cannot_be_used_is_refused(file, cause):
    with pytest.raises(BadImage, match=cause):
        decode_image(file)


def test_a_file_over_the_limit_is_refused():
    with pytest.raises(BadImage, match="32 MiB"):
        decode_image(picture(0).ljust(MOST_BYTES + 1))
