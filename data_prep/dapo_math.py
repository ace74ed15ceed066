"""Writes DAPO-Math-17k (Yu et al. 2025) as train.parquet, each problem once. The hub's file has each 100 times."""

import argparse

from data_prep.command import Splits, run
from data_prep.outputs import Split
from data_prep.sources import Source, source_parser
from data_prep.terminal import counted, say
from rlcore.data.formats.columns import Columns
from rlcore.data.records import make_row
from rlcore.data.rows import Row, read_rows
from rlcore.errors import UserError
from rlcore.rewards.built_in.verdict import BadGroundTruth, accepted_answers
from rlcore.settings.schema.data import DataSettings

SOURCE = Source("BytedTsinghua-SIA/DAPO-Math-17k", "data/dapo-math-17k.parquet", ("train",), Columns("prompt"))


def answer_of(row: Row) -> str | None:
    try:
        return accepted_answers(row.ground_truth)[0]
    except BadGroundTruth:
        return None


def make_splits(options: argparse.Namespace) -> Splits:
    files = SOURCE.find(options)["train"]
    total = 0
    problems: dict[tuple[str, ...], tuple[Row, set[str | None]]] = {}  # the first copy, and every copy's answer
    for row in read_rows(files, DataSettings()):
        problems.setdefault(tuple(row.texts), (row, set()))[1].add(answer_of(row))
        total += 1
    rows = []
    left_out = []
    for row, answers in problems.values():
        if len(answers) > 1 or None in answers:
            left_out.append(f"  {row.place}")
        else:  # the prompts come with their instruction
            rows.append(
                make_row("math_dapo", row.prompt, *answers, chat=False) | {"extra_info": row.extra_info or None}
            )
    if not rows:
        raise UserError(f"{', '.join(files)} has no problem with an answer. Correct --local_dataset_path.")
    say(f"Read {counted(total, 'row')}, which hold {counted(len(problems), 'distinct problem')}.")
    if total > len(problems):
        say(f"Each is written once, so an epoch of the original is about {total / len(problems):.3g} epochs of this.")
    if left_out:
        say(f"Left out {counted(len(left_out), 'problem')} with no answer, or with copies whose answers differ:")
        say("\n".join(left_out[:5]))
    return {"train": Split(rows, inputs=files)}


def main() -> None:
    run(source_parser("dapo_math", __doc__), make_splits)


if __name__ == "__main__":
    main()
