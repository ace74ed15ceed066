"""Writes GSM8K (Cobbe et al. 2021) as train.parquet and test.parquet."""

import re
from argparse import Namespace

from data_prep.command import Record, Splits, run
from data_prep.math import INSTRUCTION as BOXED_INSTRUCTION
from data_prep.problems import Problem, Unusable, prepare, text_in
from data_prep.sources import Source, source_parser
from rlcore.data.formats.columns import Columns

SOURCE = Source("openai/gsm8k", "main/{split}-00000-of-00001.parquet", ("train", "test"), Columns("question", "answer"))
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'  # verl's, so results compare
_WITH_THOUSANDS = re.compile(r"[^\d,]*[1-9]\d{0,2}(,\d\d)*(,\d{3})+(\.\d+)?[^\d,]*")


def final_number(solution: str) -> str:
    _, marker, final = solution.rpartition("####")
    if not marker or not final.strip():
        raise Unusable("the answer must end with '#### NUMBER'")
    answer = final.strip()
    # Other commas belong to the answer, as in the list "2,5".
    return answer.replace(",", "") if _WITH_THOUSANDS.fullmatch(answer) else answer


def to_problem(record: Record, instruction: str = INSTRUCTION) -> Problem:
    question = text_in(record, "question")
    answer = text_in(record, "answer")
    return Problem(f"{question} {instruction}", final_number(answer), {"answer": answer, "question": question})


def _splits(options: Namespace) -> Splits:
    source, instruction = ("gsm8k_boxed", BOXED_INSTRUCTION) if options.boxed else (SOURCE.repository, INSTRUCTION)
    return prepare(SOURCE, source, lambda record: to_problem(record, instruction), options)


def main() -> None:
    parser = source_parser("gsm8k", __doc__)
    parser.add_argument("--boxed", action="store_true", help="ask for a boxed answer, and grade it as MATH's are")
    run(parser, _splits)


if __name__ == "__main__":
    main()
