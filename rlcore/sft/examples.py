"""Loads supervised data as training rows, and finds the errors in it before a model loads."""

import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from rlcore.data.errors import DataError, Place
from rlcore.data.order import choose_rows
from rlcore.data.store import RowStore
from rlcore.data.tokenize import ChatTokenizer
from rlcore.images.placeholders import BadPlaceholders, ImageCounts, Placeholders
from rlcore.images.sources import RowImage
from rlcore.images.store import ImageStore, with_image_sizes
from rlcore.settings.schema.data import DataSettings
from rlcore.settings.schema.sft import SftSettings
from rlcore.sft.encoding import DemonstrationEncoder, MaskedSequence
from rlcore.sft.formats import Demonstration, DemonstrationReader
from rlcore.types import TrainingRow

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 30

Example = list[TrainingRow]  # of one row of the data. A conversation may need several


class _Stored(NamedTuple):
    place: Place
    sequences: list[MaskedSequence]
    images: tuple[RowImage, ...]  # neither these nor the sequences have the files


@dataclass
class Affected:
    """The rows to which something has happened."""

    count: int = 0
    first: Place | None = None

    def add(self, place: Place) -> None:
        self.count += 1
        self.first = self.first or place


class ExampleSet:
    """The examples of some files. All are tokenised at once, and kept on the disk."""

    def __init__(
        self,
        files: Sequence[str],
        chat_tokenizer: ChatTokenizer,
        encoder: DemonstrationEncoder,
        data: DataSettings,
        settings: SftSettings,
        max_samples: int = -1,
        seed: int | None = None,
    ) -> None:
        """`seed` picks the `max_samples` rows before any are left out. With None, the first rows are taken."""
        self.files = files
        self._chat_tokenizer = chat_tokenizer
        self._data = data
        self._limit = settings.max_length
        self.formats: Counter[str] = Counter()
        self.tokens = 0
        self.trained_tokens = 0
        self.longest = 0  # the tokens of a sequence
        self.largest_id = 0
        self.dropped = Affected()  # by data.filter_overlong_prompts
        self.truncated = Affected()
        self.emptied = Affected()  # left out, since truncation has removed all that they train
        self.with_unshown_text = Affected()
        self.with_plain_prompt = Affected()  # which gets no chat template
        self.with_own_system_message = Affected()
        self.image_counts = ImageCounts()
        self._image_store = ImageStore()
        read = with_image_sizes(DemonstrationReader(data, settings, bool(chat_tokenizer.template)).read(files))
        demonstrations = RowStore(each._replace(images=self._image_store.put(each.images)) for each in read)
        chosen = choose_rows(len(demonstrations), max_samples, seed)
        digest = hashlib.sha256()

        def usable_examples() -> Iterator[_Stored]:
            next_report = time.monotonic() + _PROGRESS_SECONDS
            for done, index in enumerate(chosen.tolist()):
                demonstration = demonstrations[index]
                sequences, has_unshown_text = encoder.encode(demonstration)
                if has_unshown_text:
                    self.with_unshown_text.add(demonstration.place)
                if sequences := self._within_limit(sequences, demonstration.place):
                    self._count_kind(demonstration)
                    content = demonstration[2:6]  # the marks in its text stand for its images
                    digest.update(json.dumps(content, sort_keys=True, default=str).encode())
                    self._count_tokens(sequences)
                    self.image_counts.add(sequences[-1].images)
                    yield _Stored(demonstration.place, sequences, demonstration.images)
                if time.monotonic() > next_report:
                    logger.info(f"Tokenised {done:,} of {len(chosen):,} rows.")
                    next_report = time.monotonic() + _PROGRESS_SECONDS

        self._examples = RowStore(usable_examples())
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: int) -> Example:
        place, sequences, images = self._examples[index]
        files = {image.digest: self._image_store.read(image, place) for image in images}
        return [_training_row(sequence, files) for sequence in sequences]

    def refuse_stray_placeholders(self, placeholders: Placeholders) -> None:
        """Checks the sequences without images, once the run is known to have some."""
        for index in range(len(self)):
            place, sequences, _ = self._examples[index]
            try:
                for ids in (sequence.ids for sequence in sequences if not sequence.images):
                    placeholders.check_text(self._chat_tokenizer.decode(ids, skip_special_tokens=False))
            except BadPlaceholders as error:
                raise DataError(f"{place}: {error}") from None

    def _within_limit(self, sequences: list[MaskedSequence], place: Place) -> list[MaskedSequence]:
        longest = max(len(sequence.ids) for sequence in sequences)
        if longest <= self._limit:
            return sequences
        if self._data.filter_overlong_prompts:
            self.dropped.add(place)
            return []
        if self._data.truncation == "error":
            raise DataError(
                f"{place} has {longest:,} tokens, and data.max_length is {self._limit:,}.\nRaise the limit, drop such "
                "rows with data.filter_overlong_prompts=true, or cut them with data.truncation=left, right or middle."
            )
        try:
            kept = [sequence for sequence in map(self._truncate, sequences) if any(sequence.mask)]
        except BadPlaceholders as error:
            raise DataError(
                f"{place}: {error}\nRaise data.max_length from {self._limit:,}, make images smaller with "
                "data.mm_processor_kwargs, or drop such rows with data.filter_overlong_prompts=true."
            ) from None
        (self.truncated if kept else self.emptied).add(place)
        return kept

    def _truncate(self, sequence: MaskedSequence) -> MaskedSequence:
        if len(sequence.ids) <= self._limit:
            return sequence
        positions, images = self._chat_tokenizer.kept_positions(
            len(sequence.ids), sequence.images, self._limit, self._data.truncation
        )
        mask = [False, *(sequence.mask[position] for position in positions[1:])]  # nothing predicts the first token
        return MaskedSequence([sequence.ids[position] for position in positions], mask, images)

    def _count_kind(self, demonstration: Demonstration) -> None:
        self.formats[demonstration.format] += 1
        opening = demonstration.prompt or demonstration.completion
        if isinstance(opening, list) and opening[0]["role"] == "system":
            self.with_own_system_message.add(demonstration.place)
        elif isinstance(opening, str) and demonstration.prompt:
            self.with_plain_prompt.add(demonstration.place)

    def _count_tokens(self, sequences: list[MaskedSequence]) -> None:
        for ids, mask, _ in sequences:
            self.tokens += len(ids)
            self.trained_tokens += sum(mask)
            self.longest = max(self.longest, len(ids))
            self.largest_id = max(self.largest_id, *ids)


def _training_row(sequence: MaskedSequence, files: dict[str, bytes]) -> TrainingRow:
    """`files` has the images' files by digest."""
    start = sequence.mask.index(True)
    length = len(sequence.ids) - start
    return TrainingRow(
        prompt_ids=sequence.ids[:start],
        response_ids=sequence.ids[start:],
        loss_mask=sequence.mask[start:],
        logprobs=[0.0] * length,
        weight_versions=[0] * length,
        images=tuple(replace(image, file=files[image.digest]) for image in sequence.images),
    )
