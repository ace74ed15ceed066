"""What one pass over some rows finds. It keeps a few numbers for each row, and not the rows."""

import math
import random
import re
from array import array
from collections import Counter
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from itertools import islice

from data_prep.inspection.fingerprints import fingerprint
from data_prep.inspection.own_answers import OwnAnswers
from rlcore.data.errors import brief
from rlcore.data.rows import Row
from rlcore.data.template_check import TemplateCheck
from rlcore.data.tokenize import ChatTokenizer
from rlcore.images.placeholders import ImageCounts
from rlcore.settings.schema.data import DataSettings

EXAMPLES = 3
ROWS_AT_ONCE = 256
_TEMPLATE_MARK = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|\[INST\]|<start_of_turn>|\nAssistant:")


@dataclass
class Tally:
    """Counts the rows that have one kind of problem, and keeps a few examples."""

    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, row: Row, detail: str) -> None:
        self.count += 1
        if self.count <= EXAMPLES:
            self.examples.append(f"{row.place}: {detail}")


class Survey:
    def __init__(
        self, settings: DataSettings, chat_tokenizer: ChatTokenizer | None, answers: OwnAnswers, sample_size: int
    ) -> None:
        self._settings = settings
        self._chat_tokenizer = chat_tokenizer
        self._answers = answers
        self._sample_size = sample_size
        self.sources: Counter[str] = Counter()
        self.lengths = array("q")
        self.images_in_row: Counter[int] = Counter()  # how many rows have each number of images
        self.largest_image = (0, 0)
        self.image_counts = ImageCounts()  # known only with a model
        self.overlong = Tally()
        self.templated = Tally()
        self.bad_truths = Tally()
        self.repeats = Tally()
        self.conflicts = Tally()
        self.overlap = Tally()
        self.no_truths = Tally()
        self._check_template = TemplateCheck(chat_tokenizer) if chat_tokenizer else None
        self.sample: list[Row] = []  # drawn evenly from the rows that the reward can take
        self.gradable = 0
        self._answer_of: dict[bytes, int] = {}
        self._random = random.Random(0)

    def read(self, rows: Iterator[Row], held_out: Container[bytes], progress: Callable[[int], object]) -> None:
        """`held_out` has the fingerprints of the validation questions."""
        while batch := list(islice(rows, ROWS_AT_ONCE)):
            for row in batch:
                if self._check_template:
                    self._check_template(row)
                self.sources[row.data_source] += 1
                self._note_images(row)
                self._note_copies(row, held_out)
                self._note_template(row)
                self._note_answer(row)
            encoded = self._chat_tokenizer.encode_with_images(batch) if self._chat_tokenizer else []
            for row, (ids, images) in zip(batch, encoded, strict=False):
                self.image_counts.add(images)
                self.lengths.append(len(ids))
                if len(ids) > self._settings.max_prompt_length:
                    self.overlong.add(row, f"{len(ids):,} tokens")
            progress(self.sources.total())

    def _note_images(self, row: Row) -> None:
        if row.images:
            self.images_in_row[len(row.images)] += 1
            self.largest_image = max(self.largest_image, *(image.size for image in row.images), key=math.prod)

    def _note_copies(self, row: Row, held_out: Container[bytes]) -> None:
        key = fingerprint("\n".join(row.texts))
        answer = hash(str(row.ground_truth).strip())
        if key in self._answer_of:
            self.repeats.add(row, brief(row.question))
        if self._answer_of.setdefault(key, answer) != answer:
            self.conflicts.add(row, f"{brief(row.ground_truth)} for {brief(row.question)}")
        if held_out and fingerprint(row.question) in held_out:
            self.overlap.add(row, brief(row.question))

    def _note_template(self, row: Row) -> None:
        gets_template = not isinstance(row.prompt, str) or self._settings.system_prompt
        if gets_template and (mark := _TEMPLATE_MARK.search("\n".join(row.texts))):
            self.templated.add(row, brief(mark[0]))

    def _note_answer(self, row: Row) -> None:
        if problem := self._answers.bad_ground_truth(row):
            self.bad_truths.add(row, problem)
        elif row.ground_truth is None:
            self.no_truths.add(row, f"its columns are {brief(list(row.columns))}")
        elif self._answers.reward_of(row.data_source):
            self.gradable += 1
            if len(self.sample) < self._sample_size:
                self.sample.append(row)
            else:  # reservoir sampling
                slot = self._random.randrange(self.gradable)
                if slot < self._sample_size:
                    self.sample[slot] = row
