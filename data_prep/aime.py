"""Writes a year's 30 problems of the American Invitational Mathematics Examination as test.parquet."""

from data_prep.command import Record, run
from data_prep.math import COLUMNS, boxed_problem
from data_prep.problems import Problem, Unusable, prepare, text_in
from data_prep.sources import Source, source_parser
from rlcore.data.errors import brief

SOURCES = {
    2024: Source("HuggingFaceH4/aime_2024", "data/train-00000-of-00001.parquet", ("test",), COLUMNS),
    2025: Source("math-ai/aime25", "test.jsonl", ("test",), COLUMNS),
}


def to_problem(record: Record) -> Problem:
    answer = text_in(record, "answer").strip()
    if not answer.isdecimal():
        raise Unusable(f"the answer must be a whole number, and is {brief(answer)}")
    return boxed_problem(record, answer.lstrip("0") or "0")  # the exam writes 25 as 025


def main() -> None:
    parser = source_parser("aime", __doc__, "aime{year}")
    parser.add_argument("--year", type=int, choices=SOURCES, default=2024, help="(default: %(default)s)")
    run(parser, lambda options: prepare(SOURCES[options.year], f"aime{options.year}", to_problem, options))


if __name__ == "__main__":
    main()
