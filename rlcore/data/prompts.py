"""Loads data files as prompts, and finds the errors in them before a model loads."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlcore.data.digests import Digests
from rlcore.data.errors import DataError, Place
from rlcore.data.lengths import LengthBound
from rlcore.data.order import choose_rows
from rlcore.data.rows import Row, read_rows
from rlcore.data.store import RowStore
from rlcore.data.template_check import TemplateCheck
from rlcore.data.tokenize import ChatTokenizer
from rlcore.images.marks import SLOT
from rlcore.images.placeholders import BadPlaceholders, ImageCounts, Placeholders
from rlcore.images.store import ImageStore, with_image_sizes
from rlcore.settings.schema.data import DataSettings
from rlcore.types import SINGLE_TURN, Images, Task

ROWS_AT_ONCE = 256
ALWAYS_TOKENISED = 8192


class PromptSet:
    """The prompts of some files, with overlong ones dropped, truncated or refused. Each is tokenised on access."""

    def __init__(
        self,
        files: Sequence[str],
        chat_tokenizer: ChatTokenizer,
        settings: DataSettings,
        check: Callable[[Row], object] = lambda _: None,
        max_samples: int = -1,
        seed: int | None = None,
        choose_agent: Callable[[Row], Row] = lambda row: row,
    ) -> None:
        """Reads and validates the files, calling `choose_agent` and then `check` on every row.

        `seed` picks the `max_samples` rows before overlong ones are dropped. With None, the first rows are taken.
        """
        self.files = files
        self._chat_tokenizer = chat_tokenizer
        self._settings = settings
        self.data_sources: Counter[str] = Counter()
        self.agents: Counter[str] = Counter()
        self.column_names = {"prompt"}  # those that `Task.columns` has for at least one row
        self.plain_strings = 0
        self.own_system_prompts = 0
        self.rows_without_ground_truth = 0
        self.first_empty_slot: Place | None = None  # of a prompt with `<image>` and no image
        self.image_counts = ImageCounts()
        self.image_bytes = 0  # of all the rows in the files
        self._image_store = ImageStore()
        check_template = TemplateCheck(chat_tokenizer)
        bound = LengthBound(chat_tokenizer, settings.max_prompt_length)
        bounds = array("q")
        digests = Digests(settings)

        def check_and_record(row: Row) -> Row:
            row = choose_agent(row)
            check(row)
            check_template(row)
            self._count(row)
            bounds.append(bound(row))
            digests.add(row)
            return row._replace(images=self._image_store.put(row.images)) if row.images else row

        # Plain tuples pickle several times as fast as named ones.
        rows = map(check_and_record, with_image_sizes(read_rows(files, settings)))
        self._rows = RowStore(row.place + row[1:] for row in rows)
        self.rows_in_files = len(self._rows)

        chosen = choose_rows(len(self._rows), max_samples, seed)
        self.chosen = chosen  # the rows' numbers in the files, with the dropped ones
        overlong = self._find_overlong(chosen, np.asarray(bounds))
        self.dropped = len(overlong) if settings.filter_overlong_prompts else 0
        self.truncated = len(overlong) - self.dropped
        self.kept = chosen[~np.isin(chosen, overlong)] if self.dropped else chosen
        self.digest = digests.of_prompts(self.kept)
        self.column_digests = digests.of_other_columns()

    def __len__(self) -> int:
        return len(self.kept)

    def __getitem__(self, index: int) -> Task:
        row = self.row(index)
        limit = self._settings.max_prompt_length
        files = (image._replace(file=self._image_store.read(image, row.place)) for image in row.images)
        ((ids, images),) = self._tokenise([row._replace(images=tuple(files))])
        if len(ids) > limit:
            ids, images = self._truncate(row, ids, images)
        return row.as_task(ids, int(self.kept[index]), images)

    def refuse_stray_placeholders(self, placeholders: Placeholders) -> None:
        """Checks the rows without images, once the run is known to have some. The others have been tokenised."""
        for index in range(len(self)):
            row = self.row(index)
            try:
                placeholders.check_text("" if row.images else str([row.prompt, row.tools]))
            except BadPlaceholders as error:
                raise DataError(f"{row.place}: {error}") from None

    def row(self, index: int) -> Row:
        """The row from which `self[index]` is made, not tokenised and without its images' files."""
        return self._row(self.kept[index])

    def _row(self, index: int) -> Row:
        fields: Any = self._rows[index]
        return Row(Place(*fields[:3]), *fields[3:])

    def _count(self, row: Row) -> None:
        self.data_sources[row.data_source] += 1
        self.agents[row.agent] += 1
        self.column_names.update(row.columns)
        if row.images:
            self.image_bytes += sum(len(image.file) for image in row.images)
        if not self.first_empty_slot and SLOT in row.question:
            self.first_empty_slot = row.place
        if row.ground_truth is None:
            self.rows_without_ground_truth += 1
        if isinstance(row.prompt, str):
            self.plain_strings += 1
        elif row.prompt[0]["role"] == "system":
            self.own_system_prompts += 1

    def _find_overlong(self, chosen: np.ndarray, bounds: np.ndarray) -> list[int]:
        """Returns the indices among `chosen` [rows] of the prompts over the limit.

        The first rows are all tokenised. If the length `bounds` [all rows] hold for them, a later row is tokenised only
        if its bound is over the limit.
        """
        limit = self._settings.max_prompt_length
        first = chosen[:ALWAYS_TOKENISED]
        later = chosen[ALWAYS_TOKENISED:]
        lengths = dict(self._measure(first))
        holds = all(length <= bounds[index] or bounds[index] > limit for index, length in lengths.items())
        unsure = later[bounds[later] > limit] if holds else later
        return [index for measured in (lengths.items(), self._measure(unsure)) for index, n in measured if n > limit]

    def _measure(self, indices: np.ndarray) -> Iterator[tuple[int, int]]:
        """Yields the index and token count of each of `indices` [rows]. Raises if an overlong row is not allowed."""
        settings = self._settings
        for start in range(0, len(indices), ROWS_AT_ONCE):
            rows = {index: self._row(index) for index in indices[start : start + ROWS_AT_ONCE].tolist()}
            for (index, row), (ids, images) in zip(rows.items(), self._tokenise([*rows.values()]), strict=True):
                # A conversation is rendered again at each turn, so its tokens cannot be cut.
                may_cut = row.agent == SINGLE_TURN
                is_allowed = settings.filter_overlong_prompts or (may_cut and settings.truncation != "error")
                if len(ids) > settings.max_prompt_length and not is_allowed:
                    remedy = "Raise the limit, or drop such rows with data.filter_overlong_prompts=true."
                    if may_cut:
                        remedy = (
                            "Raise the limit, drop such rows with data.filter_overlong_prompts=true, "
                            "or cut them with data.truncation=left, right or middle."
                        )
                    detail = " with its tools" if row.tools else ""
                    if images:
                        detail += f", {sum(image.end - image.start for image in images)} of them for images"
                        remedy += " data.mm_processor_kwargs can make images smaller."
                    raise DataError(
                        f"{row.place}: the prompt has {len(ids)} tokens{detail}, and data.max_prompt_length is "
                        f"{settings.max_prompt_length}.\n{remedy}"
                    )
                if len(ids) <= settings.max_prompt_length:
                    self.image_counts.add(images)
                elif images and not settings.filter_overlong_prompts:
                    self.image_counts.add(self._truncate(row, ids, images)[1])
                yield index, len(ids)

    def _truncate(self, row: Row, ids: list[int], images: Images) -> tuple[list[int], Images]:
        limit = self._settings.max_prompt_length
        # With truncation=error, only a row that `LengthBound` underestimated gets here. It must not end the run.
        side = "left" if self._settings.truncation == "error" else self._settings.truncation
        try:
            kept, images = self._chat_tokenizer.kept_positions(len(ids), images, limit, side)
        except BadPlaceholders as error:
            raise DataError(
                f"{row.place}: {error}\nRaise data.max_prompt_length from {limit}, make images smaller with "
                "data.mm_processor_kwargs, or drop such rows with data.filter_overlong_prompts=true."
            ) from None
        return [ids[position] for position in kept], images

    def _tokenise(self, rows: Sequence[Row]) -> list[tuple[list[int], Images]]:
        encoded = self._chat_tokenizer.encode_with_images(rows)
        for row, (ids, _) in zip(rows, encoded, strict=True):
            if not ids:
                raise DataError(f"{row.place}: the prompt has no tokens. Remove the row or fill it in.")
        return encoded
