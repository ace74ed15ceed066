"""Writes TinyZero's Countdown puzzles as train.parquet and test.parquet: the first rows, and those after them."""

import argparse
import re

from data_prep.command import Record, Splits, protect, run, whole_number
from data_prep.outputs import Split
from data_prep.problems import Problem, Unusable, as_rows, read_problems, text_in
from data_prep.sources import Source, source_parser
from data_prep.terminal import counted
from rlcore.data.errors import brief
from rlcore.data.formats.columns import Columns
from rlcore.errors import UserError

SOURCE = Source(
    "Jiayi-Pan/Countdown-Tasks-3to4", "data/train-00000-of-00001.parquet", ("train",), Columns("target", "nums")
)
PROMPT = (
    "Make {target} from the numbers {numbers}. Use each of them exactly once, with +, -, *, / and brackets. "
    "Reason inside <think> </think> tags. Then give the expression alone inside <answer> </answer> tags, "
    "as in <answer>(8 - 2) * 5</answer>."
)


def to_problem(record: Record) -> Problem:
    target = text_in(record, "target").strip()
    listed = str(record.get("nums"))  # a CSV cell has the list as text
    if not re.fullmatch(r"-?\d+", target) or not re.fullmatch(r"\[? *\d+(?:[, ]+\d+)+ *\]?", listed):
        raise Unusable(f"'target' and 'nums' must be a whole number and a list of them, not {brief((target, listed))}")
    numbers = re.findall(r"\d+", listed)
    truth = {"target": int(target), "numbers": [int(number) for number in numbers]}
    return Problem(PROMPT.format(target=target, numbers=", ".join(numbers)), truth, {})


def make_splits(options: argparse.Namespace) -> Splits:
    train = options.train_size
    end = options.train_size + options.test_size
    if not end:
        raise UserError("--train_size and --test_size are both 0. Raise one.")
    files = SOURCE.find(options)["train"]
    protect(files, options, ["test"])
    problems = read_problems(files, SOURCE.columns, "countdown", to_problem)
    if len(problems) < end:
        raise UserError(
            f"--train_size {train} and --test_size {options.test_size} need {counted(end, 'puzzle')}, "
            f"and the data has {len(problems):,}. Lower them."
        )
    parts = {"train": problems[:train], "test": problems[train:end]}
    return {split: Split(as_rows("countdown", split, part), inputs=files) for split, part in parts.items() if part}


def main() -> None:
    parser = source_parser("countdown", __doc__)
    parser.add_argument("--train_size", type=whole_number, default=327_680, help="rows (default: %(default)s)")
    parser.add_argument("--test_size", type=whole_number, default=1024, help="rows (default: %(default)s)")
    run(parser, make_splits)


if __name__ == "__main__":
    main()
