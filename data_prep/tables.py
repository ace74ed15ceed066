"""Reads a user's table of questions and answers. A bad row is named by file and row."""

import argparse
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from data_prep.command import Record
from data_prep.gsm8k import final_number
from data_prep.math import boxed_answer
from data_prep.problems import Unusable, text_in
from data_prep.terminal import say
from rlcore.data.errors import Place, brief
from rlcore.data.formats.columns import Columns, is_empty, missing_column
from rlcore.data.formats.readers import read_records
from rlcore.data.messages import Messages
from rlcore.data.prompt_columns import AGENT_COLUMNS, PromptColumns
from rlcore.errors import UserError
from rlcore.images.rows import RowImages
from rlcore.rewards.built_in.verdict import BadGroundTruth, accepted_answers
from rlcore.settings.schema.data import DataSettings

EXTRACTORS = {"hashes": final_number, "box": boxed_answer}
_TEXT_ONLY = "and a converted table is text. The trainer reads a table with images as it is"
_PROMPT_COLUMNS = PromptColumns(DataSettings())


class Entry(NamedTuple):
    place: Place
    messages: Messages
    answer: Any  # None under --no_answers
    others: Record


def read_entries(files: Sequence[str], options: argparse.Namespace) -> list[Entry]:
    """Reads the files' rows, and makes their values fit parquet, where each column has one type."""
    columns = Columns(prompt=options.question_key, answer=options.answer_key, others=_PROMPT_COLUMNS.names)
    entries = [_entry(place, record, options) for file in files for place, record in read_records(file, columns)]
    if not entries:
        raise UserError(f"{', '.join(files)} has no rows.")
    if any(isinstance(entry.answer, list) for entry in entries):
        entries = [e._replace(answer=[e.answer]) if isinstance(e.answer, str) else e for e in entries]
    if not _fits_one_column([entry.answer for entry in entries]):
        odd = next(e for e in entries if not _fits_one_column([entries[0].answer, e.answer]) or e is entries[-1])
        raise UserError(
            f"{odd.place}: the answer {brief(odd.answer)} does not fit one parquet column with those before it. "
            "Give the answers one shape, or store them as JSON text."
        )
    for name in dict.fromkeys(name for entry in entries for name in entry.others):
        if not _fits_one_column([entry.others.get(name) for entry in entries]):
            say(f"The values of the column {brief(name)} do not fit one parquet type, so they are stored as text.")
            for entry in entries:
                value = entry.others.get(name)
                if not isinstance(value, str | None):
                    entry.others[name] = json.dumps(value, default=str)
    return entries


def _entry(place: Place, record: Record, options: argparse.Namespace) -> Entry:
    question_key = options.question_key
    answer_key = None if options.no_answers else options.answer_key
    if question_key not in record:
        raise missing_column(place, record, question_key, "Set --question_key to the column that holds the questions.")
    if answer_key is not None and answer_key not in record:
        remedy = "Set --answer_key to the column that holds the answers, or give --no_answers if the reward needs none."
        raise missing_column(place, record, answer_key, remedy)
    others = {name: value for name, value in record.items() if name not in (question_key, answer_key)}
    try:
        messages = _messages(place, others | {question_key: record[question_key]}, question_key)
        answer = None if answer_key is None else _answer(record, answer_key, options.extract)
        others = _with_extra_info_merged(others)
        json.dumps(record, ensure_ascii=False, default=str).encode()
    except Unusable as error:
        raise UserError(f"{place}: {error}. Correct the row or remove it.") from None
    except UnicodeEncodeError as error:
        raise UserError(f"{place} holds {error.object[error.start]!a}, which is half of a character.") from None
    return Entry(place, messages, answer, others)


def _messages(place: Place, record: Record, key: str) -> Messages:
    """Reads the question as the trainer reads a prompt, so that both use and refuse the same columns."""
    if not (isinstance(record[key], list) and record[key]):
        record = record | {key: text_in(record, key).strip()}
    for name in AGENT_COLUMNS:
        if name != key and not is_empty(record.get(name)):
            raise Unusable(f"the column {name!r} is for agents, and a converted table is for single answers")
    for name in _PROMPT_COLUMNS.image_columns:
        if not is_empty(record.get(name)):
            raise Unusable(f"the column {name!r} has an image, {_TEXT_ONLY}")
    images = RowImages(place)
    prompt = _PROMPT_COLUMNS.read_prompt(place, record, key, images)
    if images:
        raise Unusable(f"{key!r} has an image, {_TEXT_ONLY}")
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if prompt[-1]["role"] != "user":
        raise Unusable(f"the last message of {key!r} must be the user's")
    text_in(prompt[-1], "content")
    return prompt


def _with_extra_info_merged(columns: Record) -> Record:
    """Merges the fields of the table's own `extra_info` column with its other columns."""
    fields = columns.get("extra_info")
    if not isinstance(fields, dict):
        return columns
    merged = dict(fields)
    for name, value in columns.items():
        if name == "extra_info":
            continue
        if merged.get(name) is None:
            merged[name] = value
        elif value is not None and value != merged[name]:
            raise Unusable(f"the column {brief(name)} and the field of that name in extra_info differ")
    return merged


def _answer(record: Record, key: str, extract: str | None) -> Any:
    if extract:
        return EXTRACTORS[extract](text_in(record, key))
    answer = record[key]
    if not (isinstance(answer, list | dict) and answer):
        return text_in(record, key).strip()
    with suppress(BadGroundTruth):
        return accepted_answers(answer)
    return answer  # a record, for Countdown or the user's own reward


def _fits_one_column(values: list[Any]) -> bool:
    """Says whether the values can be written as a field of a record, and read again."""
    stream = pa.BufferOutputStream()
    try:
        pq.write_table(pa.table({"record": [{"field": value} for value in values]}), stream)
        pq.read_schema(pa.BufferReader(stream.getvalue()))  # the reader has a limit on nesting, and the writer none
    except (pa.ArrowException, OverflowError, OSError):
        return False
    return True
