"""Loads data files as prompts, and finds every fault in them before a model loads."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from rlcore.data.files import read_table
from rlcore.data.tokenize import BadPrompt, Codec
from rlcore.errors import UserError, suggest
from rlcore.settings.schema import DataSettings
from rlcore.types import Prompt

ROWS_AT_ONCE = 1024
MAX_PROMPT_CHARACTERS = 10_000_000


@dataclass(frozen=True)
class _Entry:
    token_ids: np.ndarray
    data_source: str
    table: pa.Table  # the other columns stay in Arrow until a row is drawn
    row: int


class PromptSet:
    """The prompts of some files, under the policy for overlong ones."""

    def __init__(self, files: Sequence[str], codec: Codec, settings: DataSettings) -> None:
        self._codec, self._settings = codec, settings
        self.dropped = self.truncated = 0
        self._entries = [entry for file in files for entry in self._read(file)]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Prompt:
        entry = self._entries[index]
        row = entry.table.slice(entry.row, 1).to_pylist(maps_as_pydicts="lossy")[0]
        ground_truth, extra_info = (row["reward_model"] or {}).get("ground_truth"), row.get("extra_info")
        prompt = row[self._settings.prompt_key]
        question = prompt if isinstance(prompt, str) else prompt[-1]["content"]
        return Prompt(entry.token_ids.tolist(), entry.data_source, ground_truth, extra_info or {}, question)

    @property
    def data_sources(self) -> set[str]:
        return {entry.data_source for entry in self._entries}

    def _read(self, file: str) -> Iterator[_Entry]:
        table = read_table(file)
        self._check_columns(file, table)
        table = table.select(sorted({*self._keys, "reward_model", "extra_info"} & set(table.column_names)))
        for start in range(0, len(table), ROWS_AT_ONCE):
            part = table.slice(start, ROWS_AT_ONCE)
            prompts, sources = (part[key].to_pylist() for key in self._keys)
            texts = [self._render(prompt, file, start + i) for i, prompt in enumerate(prompts)]
            for row, (ids, source) in enumerate(zip(self._codec.encode(texts), sources, strict=True), start):
                if fitted := self._fit(ids, file, row):
                    name = "" if source is None else str(source)
                    yield _Entry(np.array(fitted, np.int32), name, table, row)

    @property
    def _keys(self) -> tuple[str, str]:
        return self._settings.prompt_key, self._settings.reward_fn_key

    def _check_columns(self, file: str, table: pa.Table) -> None:
        remedies = {
            self._settings.prompt_key: "Set data.prompt_key to the column that holds the prompts.",
            self._settings.reward_fn_key: "Add it, or set data.reward_fn_key to the column that names the task.",
            "reward_model": "Add it, with a record such as {'ground_truth': '42'} in each row.",
        }
        names = table.column_names
        for column, remedy in remedies.items():
            if column not in names:
                raise UserError(
                    f"{file} has no column {column!r}.{suggest(column, names)} "
                    f"Its columns are: {', '.join(names)}.\n{remedy}"
                )
        if len(set(names)) < len(names):
            raise UserError(f"{file} has two columns of one name: {', '.join(names)}. Rename one.")
        answers = table.schema.field("reward_model").type
        if not pa.types.is_struct(answers) or answers.get_field_index("ground_truth") < 0:
            raise UserError(
                f"{file}: the column 'reward_model' holds {answers}, but must hold records such as "
                "{'ground_truth': '42'}."
            )

    def _render(self, prompt: Any, file: str, row: int) -> str:
        try:
            text = self._codec.render(prompt)
            if len(text) > MAX_PROMPT_CHARACTERS:
                raise BadPrompt(f"has over {MAX_PROMPT_CHARACTERS:,} characters. Remove the row.")
        except BadPrompt as fault:
            raise UserError(f"{_place(file, row)}: the prompt {fault}") from fault
        return text

    def _fit(self, ids: list[int], file: str, row: int) -> list[int] | None:
        limit = self._settings.max_prompt_length
        if not ids:
            raise UserError(f"{_place(file, row)}: the prompt has no tokens. Remove the row or fill it in.")
        if len(ids) <= limit:
            return ids
        if self._settings.filter_overlong_prompts:
            self.dropped += 1
            return None
        if self._settings.truncation == "error":
            raise UserError(
                f"{_place(file, row)}: the prompt has {len(ids)} tokens, and data.max_prompt_length is {limit}.\n"
                "Raise the limit, drop such rows with data.filter_overlong_prompts=true, "
                "or cut them with data.truncation=left, right or middle."
            )
        self.truncated += 1
        return self._codec.truncate(ids, limit, self._settings.truncation)


def _place(file: str, row: int) -> str:
    return f"{file}, row {row} (counting from 0)"
