"""A small task that needs an image: counting the circles in a generated picture."""

import io
import random
from typing import Any

from rlcore.data.records import make_row

DATA_SOURCE = "shapes"
_SIZES = {"train": 100, "test": 60}
_QUESTION = "<image>How many circles are in the picture? Answer with a number."
_MOST_CIRCLES = 5
_SIDE = 256  # pixels
_CELLS = 3  # on a side. A circle lies within a cell, so no two touch
_COLOURS = ("red", "blue", "green", "orange", "purple")


def make_splits(shuffles_pictures: bool = False) -> dict[str, list[dict[str, Any]]]:
    """Generates rows that all have one question, and in which each count is equally common.

    With `shuffles_pictures`, each row gets the picture of a random row, so looking at it is of no use.
    """
    rng = random.Random(0)
    splits = {}
    for split, size in _SIZES.items():
        counts = [index % _MOST_CIRCLES + 1 for index in range(size)]
        pictures = [_draw(count, rng) for count in counts]
        if shuffles_pictures:
            random.Random(1).shuffle(pictures)
        splits[split] = [
            make_row(DATA_SOURCE, _QUESTION, str(count), split=split, index=index) | {"images": [{"bytes": picture}]}
            for index, (count, picture) in enumerate(zip(counts, pictures, strict=True))
        ]
    return splits


def _draw(circles: int, rng: random.Random) -> bytes:
    """Returns a PNG file."""
    from PIL import Image, ImageDraw  # every reader of data imports this module, and few need Pillow

    picture = Image.new("RGB", (_SIDE, _SIDE), "white")
    canvas = ImageDraw.Draw(picture)
    cell_side = _SIDE // _CELLS
    for cell in rng.sample(range(_CELLS**2), circles):
        x, y = (place * cell_side + cell_side // 2 + rng.randint(-8, 8) for place in divmod(cell, _CELLS))
        radius = rng.randint(22, 30)
        canvas.ellipse((x - radius, y - radius, x + radius, y + radius), fill=rng.choice(_COLOURS))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()
