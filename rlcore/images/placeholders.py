"""Puts each image's tokens in the place of the one placeholder that a chat template writes for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rlcore.errors import UserError
from rlcore.images.decoding import BadImage
from rlcore.images.marks import MARK, SLOT
from rlcore.images.sources import RowImage
from rlcore.types import Images, ImageUse, PromptImage

if TYPE_CHECKING:  # it imports transformers
    from rlcore.images.processor import ImageProcessor

ImageTokens = tuple[PromptImage, Sequence[int]]  # an image, whose place does not count, and its tokens


class BadPlaceholders(ValueError):
    """A sequence and its images do not fit together. The text says why, and may follow the name of a row."""


class Placeholders:
    """One for each run with images."""

    def __init__(self, processor: "ImageProcessor", tokenizer: Any) -> None:
        self.processor = processor
        vocabulary = {number: token for token, number in tokenizer.get_vocab().items()}
        if processor.image_token_id not in vocabulary:
            raise UserError(
                f"The tokenizer has no token {processor.image_token_id}, which is the model's placeholder for an "
                "image. Use the model's own tokenizer."
            )
        self._names = {number: vocabulary.get(number, f"<{number}>") for number in processor.placeholder_ids}

    def tokens_of(self, images: Sequence[RowImage]) -> list[ImageTokens]:
        """Takes images whose sizes are known."""
        found: list[ImageTokens] = []
        for number, image in enumerate(images, 1):
            try:
                found.append((image.unplaced, self.processor.tokens(*image.size)))
            except BadImage as error:
                raise BadPlaceholders(f"image {number} {error}.") from None
        return found

    def expand(self, ids: Sequence[int], images: Sequence[ImageTokens]) -> tuple[list[int], Images]:
        """`ids` has one placeholder for each of `images`. Returns the model's tokens, and the placed images."""
        image_id = self.processor.image_token_id
        places = [place for place, token in enumerate(ids) if token in self._names]
        others = [ids[place] for place in places if ids[place] != image_id]
        if others or len(places) > len(images):
            raise BadPlaceholders(_stray(self._names[others[0] if others else image_id]))
        if len(places) < len(images):
            raise BadPlaceholders(
                f"the chat template writes {self._names[image_id]} for {len(places)} of the {len(images)} images. "
                "Put images in user messages, and use the model's own chat template."
            )
        expanded: list[int] = []
        placed = []
        done = 0
        for place, (image, tokens) in zip(places, images, strict=True):
            expanded += ids[done:place]
            placed.append(replace(image, start=len(expanded), end=len(expanded) + len(tokens)))
            expanded += tokens
            done = place + 1
        return [*expanded, *ids[done:]], tuple(placed)

    def check_text(self, text: str) -> None:
        """Refuses the text of a row without images if it has a placeholder, or the place of an image that is lost."""
        if found := [SLOT] if SLOT in text else MARK.findall(text):
            raise BadPlaceholders(
                f"the text has {found[0]}, and the row has no image. In a run with images, each {SLOT} needs one."
            )
        for name in self._names.values():
            if name in text:
                raise BadPlaceholders(_stray(name))


def _stray(name: str) -> str:
    return (
        f"the text has the token {name}, which in a run with images may stand only for an image. "
        f"Remove it, or write {SLOT} where the data has an image."
    )


def truncated(
    length: int, images: Images, limit: int, cut: Callable[[list[int], int], list[int]]
) -> tuple[list[int], Images]:
    """The positions that remain of a sequence of `length` tokens, and its images at their new places.

    Only text is removed, by `cut(positions, how many stay)`. Each image keeps the token on either side of it, which
    is where many templates open and close one.
    """
    whole = {place for image in images for place in range(max(image.start - 1, 0), min(image.end + 1, length))}
    if whole and len(whole) + 2 > limit:
        raise BadPlaceholders(
            f"its images alone take {len(whole):,} tokens, which leaves no room for text, and an image is never cut."
        )
    kept = sorted([*whole, *cut([place for place in range(length) if place not in whole], limit - len(whole))])
    starts = [kept.index(image.start) for image in images]
    moved = (
        replace(image, start=start, end=start + image.end - image.start)
        for image, start in zip(images, starts, strict=True)
    )
    return kept, tuple(moved)


@dataclass
class ImageCounts:
    """The images in the rows that a run uses."""

    rows: int = 0
    images: int = 0
    tokens: int = 0
    most_tokens: int = 0  # of one image
    most_in_row: int = 0

    def add(self, images: Images) -> None:
        if images:
            lengths = [image.end - image.start for image in images]
            self.rows += 1
            self.images += len(images)
            self.tokens += sum(lengths)
            self.most_tokens = max(self.most_tokens, *lengths)
            self.most_in_row = max(self.most_in_row, len(images))


def image_use(options: dict[str, Any], training: ImageCounts, validation: ImageCounts) -> ImageUse:
    return ImageUse(
        processor_options=options,
        in_training_data=training.rows > 0,
        most_tokens=max(training.most_tokens, validation.most_tokens, 1),
        most_in_sequence=max(training.most_in_row, validation.most_in_row, 1),
    )
