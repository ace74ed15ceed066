"""Writes MATH-500, the 500 problems of MATH's test split that Lightman et al. (2023) held out, as test.parquet."""

from functools import partial

from data_prep.command import Record, run
from data_prep.math import COLUMNS, boxed_problem
from data_prep.problems import Problem, prepare, text_in
from data_prep.sources import Source, source_parser

SOURCE = Source("HuggingFaceH4/MATH-500", "test.jsonl", ("test",), COLUMNS)


def to_problem(record: Record) -> Problem:
    return boxed_problem(record, text_in(record, "answer").strip())


def main() -> None:
    run(source_parser("math500", __doc__), partial(prepare, SOURCE, SOURCE.repository, to_problem))


if __name__ == "__main__":
    main()
