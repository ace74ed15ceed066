"""Turns a table of questions and answers into training data. Other columns go to extra_info."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_prep.command import Record, Splits, new_parser, protect, run
from data_prep.inspection.fingerprints import fingerprint
from data_prep.outputs import Split
from data_prep.tables import EXTRACTORS, Entry, read_entries
from data_prep.terminal import counted, say
from rlcore.coded_warning import CodedWarning
from rlcore.data.errors import brief
from rlcore.data.files import find_files
from rlcore.data.records import make_row
from rlcore.errors import UserError
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.built_in.verdict import BadGroundTruth
from rlcore.settings.schema.reward import RewardSettings

_DESCRIBED_SOURCES = 10
_WARNINGS_BY_PATTERN = {
    r"\S\s*(####|\\boxed)": CodedWarning(
        "solution_as_answer", "may be a whole solution. Use --extract to keep only the final answer."
    ),
    r"^-?[\d.]+,\d{1,2}$": CodedWarning(
        "decimal_comma", "may have a decimal comma, which rewards read as a list. Write 2,5 as 2.5."
    ),
    r"^[\d.,]+-$|^\(\d+(\.\d+)?\)$": CodedWarning(
        "accounting_negative", "may be a negative number written as 5- or (5). Write it as -5."
    ),
}


def make_splits(options: argparse.Namespace) -> Splits:
    if options.question_key == options.answer_key and not options.no_answers:
        raise UserError("--question_key and --answer_key name the same column. Correct one.")
    files = find_files(options.files)
    protect(files, options, ["train", "test"] if options.test_size else [options.split])
    entries = [_with_source(entry, options.data_source, Path(files[0]).stem) for entry in read_entries(files, options)]
    for entry in entries:
        source = entry.others["data_source"]
        grader = grader_name(source, RewardSettings())
        problem = _ground_truth_problem(grader, entry.answer) if grader else None
        if problem:
            raise UserError(
                f"{entry.place}: {problem}, which the reward of the data source {brief(source)} needs.\n"
                "Correct the row, take the answer from a solution with --extract, or choose another --data_source."
            )
    for pattern, warning in _WARNINGS_BY_PATTERN.items():
        if suspects := [entry for entry in entries if re.search(pattern, str(entry.answer))]:
            say(f"Warning: {counted(len(suspects), 'answer')}, first in {suspects[0].place}, {warning}")
    parts = hold_out(entries, options.test_size, options.seed) if options.test_size else {options.split: entries}
    splits = {}
    for name, part in parts.items():
        rows = [_row(entry, name, index, options) for index, entry in enumerate(part)]
        splits[name] = Split(rows, inputs=files)
    return splits


def hold_out(entries: Sequence[Entry], size: float, seed: int) -> dict[str, list[Entry]]:
    """Splits the entries into train and test. Copies of a question stay together, and row order does not matter."""
    keys = [fingerprint(entry.messages[-1]["content"], seed) for entry in entries]
    questions = sorted(set(keys))
    count = int(size) if size >= 1 else max(1, round(size * len(questions)))
    if count >= len(questions):
        raise UserError(
            f"--test_size {size:g} leaves nothing to train on: the data has "
            f"{counted(len(questions), 'distinct question')}. Lower it."
        )
    parts: dict[str, list[Entry]] = {"train": [], "test": []}
    for key, entry in zip(keys, entries, strict=True):
        parts["test" if key < questions[count] else "train"].append(entry)
    return parts


def describe_reward(rows: Sequence[Record]) -> str:
    """Returns a message on which reward the rows' data source gets, or on which ones would fit it."""
    source = rows[0]["data_source"]
    answer_forms = {name: grader.form.format("ANSWER") for name, grader in GRADERS.items()}
    if own := grader_name(source, RewardSettings()):
        form = answer_forms[own]
        return f"The data source {brief(source)} has the built-in reward {own}. A response answers with: {form}"
    fitting = [
        name
        for name in GRADERS
        if not any(_ground_truth_problem(name, row["reward_model"]["ground_truth"]) for row in rows)
    ]
    lines = [f"  reward.default={name:<12} a response answers with: {answer_forms[name]}" for name in fitting]
    heading = f"The data source {brief(source)} has no built-in reward. Train with one of these:"
    return "\n".join([heading, *lines, "  custom_reward_function.path=FILE"])


def _with_source(entry: Entry, given: str, file_name: str) -> Entry:
    source = given.strip() or str(entry.others.get("data_source") or "").strip() or file_name
    return entry._replace(others=entry.others | {"data_source": source})


def _ground_truth_problem(grader: str, answer: Any) -> str | None:
    try:
        GRADERS[grader].check(answer)
    except BadGroundTruth as error:
        return str(error)
    return None


def _row(entry: Entry, split: str, index: int, options: argparse.Namespace) -> Record:
    *earlier, last = entry.messages
    if options.plain and earlier:
        raise UserError(f"{entry.place} has several messages, which make no plain string. Leave out --plain.")
    text = f"{last['content']} {options.instruction}" if options.instruction else last["content"]
    prompt = text if options.plain else [*earlier, last | {"content": text}]
    numbering = {name: value for name, value in (("split", split), ("index", index)) if name not in entry.others}
    others = numbering | entry.others
    return make_row(str(others.pop("data_source")), prompt, entry.answer, chat=False) | {"extra_info": others}


def size(text: str) -> float:
    """Parses `--test_size`, which is a number of questions or a fraction below 1."""
    value = float(text)
    if not (0 <= value < 1 or (value >= 1 and value.is_integer())):
        raise argparse.ArgumentTypeError(f"{text} must be a whole number of questions, or a share below 1")
    return value


def main() -> None:
    parser = new_parser("convert", __doc__, "converted")
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="parquet, JSONL, JSON, CSV or TSV; a folder or a glob of them")
    add("--question_key", default="question", metavar="COLUMN", help="(default: %(default)s)")
    add("--answer_key", default="answer", metavar="COLUMN", help="(default: %(default)s)")
    answers = parser.add_mutually_exclusive_group()
    answers.add_argument(
        "--extract", choices=EXTRACTORS, help="the answer follows the column's last ####, or is in its last \\boxed{}"
    )
    answers.add_argument("--no_answers", action="store_true", help="the table has none, and the reward needs none")
    add(
        "--data_source",
        default="",
        metavar="NAME",
        help="picks the reward (default: a column of that name, or the file's name)",
    )
    add("--instruction", metavar="TEXT", help="follows each question, after a space")
    add("--plain", action="store_true", help="store prompts as plain strings, which get no chat template")
    splitting = parser.add_mutually_exclusive_group()
    splitting.add_argument("--test_size", type=size, default=0, help="questions to hold out: a number, or a share")
    splitting.add_argument("--split", choices=["train", "test"], default="train", help="the one file to write")
    add("--seed", type=int, default=0, help="picks the held-out questions (default: %(default)s)")
    splits = run(parser, make_splits)
    rows = [row for split in splits.values() for row in split.rows]
    for source in list(dict.fromkeys(row["data_source"] for row in rows))[:_DESCRIBED_SOURCES]:
        say(describe_reward([row for row in rows if row["data_source"] == source]))


if __name__ == "__main__":
    main()
