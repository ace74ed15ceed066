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
from data_prep.terminal import brief, say
from rlcore.data.readers import Place, read_records
from rlcore.data.rows import Messages, lacks
from rlcore.errors import UserError
from rlcore.rewards.verdict import BadGroundTruth, accepted_answers

EXTRACTORS = {"hashes": final_number, "box": boxed_answer}


class Entry(NamedTuple):
    place: Place
    messages: Messages
    answer: Any
    others: Record


def read_entries(files: Sequence[str], options: argparse.Namespace) -> list[Entry]:
    """Their values fit parquet, where a column has one type."""
    entries = [_entry(place, record, options) for file in files for place, record in read_records(file)]
    if not entries:
        raise UserError(f"{', '.join(files)} has no rows.")
    if any(isinstance(entry.answer, list) for entry in entries):
        entries = [e._replace(answer=[e.answer]) if isinstance(e.answer, str) else e for e in entries]
    if not _fit([entry.answer for entry in entries]):
        odd = next(e for e in entries if not _fit([entries[0].answer, e.answer]) or e is entries[-1])
        raise UserError(
            f"{odd.place}: the answer {brief(odd.answer)} does not fit one parquet column with those before it. "
            "Give the answers one shape, or store them as JSON text."
        )
    for name in dict.fromkeys(name for entry in entries for name in entry.others):
        if not _fit([entry.others.get(name) for entry in entries]):
            say(f"The values of the column {brief(name)} do not fit one parquet type, so they are stored as text.")
            for entry in entries:
                if not isinstance(value := entry.others.get(name), str | None):
                    entry.others[name] = json.dumps(value, default=str)
    return entries


def _entry(place: Place, record: Record, options: argparse.Namespace) -> Entry:
    keys = {"question": options.question_key, "answer": options.answer_key}
    for role, key in keys.items():
        if key not in record:
            raise lacks(place, record, key, f"Set --{role}_key to the column that holds the {role}s.")
    try:
        messages, answer = _messages(record, options.question_key), _answer(record, options.answer_key, options.extract)
        json.dumps(record, ensure_ascii=False, default=str).encode()
    except Unusable as fault:
        raise UserError(f"{place}: {fault}. Correct the row or remove it.") from None
    except UnicodeEncodeError as error:
        raise UserError(f"{place} holds {error.object[error.start]!a}, which is half of a character.") from None
    others = {name: value for name, value in record.items() if name not in keys.values()}
    if isinstance(others.get("extra_info"), dict):
        others = others.pop("extra_info") | others
    return Entry(place, messages, answer, others)


def _messages(record: Record, key: str) -> Messages:
    if not (isinstance(question := record[key], list) and question and all(isinstance(m, dict) for m in question)):
        return [{"role": "user", "content": text_in(record, key).strip()}]
    messages = [{"role": text_in(m, "role"), "content": text_in(m, "content")} for m in question]
    if messages[-1]["role"] != "user":
        raise Unusable(f"the last message of {key!r} must be the user's")
    return messages


def _answer(record: Record, key: str, extract: str | None) -> Any:
    if extract:
        return EXTRACTORS[extract](text_in(record, key))
    if not (isinstance(answer := record[key], list | dict) and answer):
        return text_in(record, key).strip()
    with suppress(BadGroundTruth):
        return accepted_answers(answer)
    return answer  # a record, for Countdown or the user's own reward


def _fit(values: list[Any]) -> bool:
    try:
        pq.write_table(pa.table({"values": values}), pa.MockOutputStream())
    except (pa.ArrowException, OverflowError):
        return False
    return True
