"""The generated pictures, counted by another method than the one that draws them."""

import io

from PIL import Image, ImageDraw

from rlcore.data.built_in.shapes import make_splits


def circles_in(row):
    picture = Image.open(io.BytesIO(row["images"][0]["bytes"])).convert("L").point(lambda grey: 255 * (grey < 250))
    count = 0
    while (place := picture.tobytes().find(b"\xff")) >= 0:
        ImageDraw.floodfill(picture, (place % picture.width, place // picture.width), 0)
        count += 1
    return count


def matches(rows):
    return sum(str(circles_in(row)) == row["reward_model"]["ground_truth"] for row in rows)


def test_a_label_is_the_number_of_circles_unless_the_pictures_are_shuffled():
    splits = make_splits()
    assert matches(splits["test"][:20]) == 20
    assert matches(make_splits(shuffles_pictures=True)["train"][:20]) < 8
    pictures = [row["images"][0]["bytes"] for rows in splits.values() for row in rows]
    assert len(set(pictures)) == len(pictures)
