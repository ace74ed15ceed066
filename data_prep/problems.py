"""Turns a public data set's records into rows, and leaves out the few that cannot be used."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from data_prep.command import Record, Splits
from data_prep.outputs import Split
from data_prep.sources import Source
from data_prep.terminal import counted, say
from rlcore.data.errors import brief
from rlcore.data.formats.columns import Columns
from rlcore.data.formats.readers import read_records
from rlcore.data.records import make_row
from rlcore.errors import UserError
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.built_in.verdict import BadGroundTruth, accepted_answers
from rlcore.settings.schema.reward import RewardSettings

MOST_LEFT_OUT = 0.05  # if a larger fraction is unusable, the file is probably another data set


class Unusable(Exception):
    """A record cannot become a row. The message says why."""


class Problem(NamedTuple):
    prompt: str
    ground_truth: Any
    extra_info: Record


def text_in(record: Record, column: str) -> str:
    """Returns a cell as text. A number is accepted too, since tables often store answers in a numeric column."""
    if column not in record:
        raise Unusable(f"it has no column {column!r}, only {brief(list(record))}")
    value = record[column]
    if not isinstance(value, str | int | float) or value != value or not str(value).strip():
        raise Unusable(f"{column!r} must be text, and is {brief(value)}")
    return value if isinstance(value, str) else accepted_answers(value)[0]


def prepare(
    source: Source, data_source: str, to_problem: Callable[[Record], Problem], options: argparse.Namespace
) -> Splits:
    splits = {}
    for name, files in source.find(options).items():
        problems = read_problems(files, source.columns, data_source, to_problem)
        splits[name] = Split(as_rows(data_source, name, problems), inputs=files)
    return splits


def read_problems(
    files: Sequence[str], columns: Columns, data_source: str, to_problem: Callable[[Record], Problem]
) -> list[Problem]:
    grader = GRADERS[str(grader_name(data_source, RewardSettings()))]
    problems = []
    errors = []
    for file in files:
        for place, record in read_records(file, columns):
            try:
                problem = to_problem(record)
                grader.check(problem.ground_truth)
                problems.append(problem)
            except (Unusable, BadGroundTruth) as error:
                errors.append(f"  {place}: {error}.")
    total = len(problems) + len(errors)
    first = "\n".join(errors[:5])
    if not total:
        raise UserError(f"{', '.join(files)} has no records.")
    if len(errors) > MOST_LEFT_OUT * total:
        raise UserError(
            f"{len(errors):,} of {counted(total, 'row')} cannot be used:\n{first}\n"
            "Correct them, or for another data set use python -m data_prep.convert."
        )
    if errors:
        say(f"Left out {len(errors):,} of {counted(total, 'row')}:\n{first}")
    return problems


def as_rows(data_source: str, split: str, problems: Sequence[Problem]) -> list[Record]:
    return [
        make_row(data_source, prompt, truth) | {"extra_info": extra_info | {"split": split, "index": index}}
        for index, (prompt, truth, extra_info) in enumerate(problems)
    ]
