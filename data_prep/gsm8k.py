"""Writes GSM8K (Cobbe et al. 2021) as train.parquet and test.parquet."""

from functools import partial

from data_prep.command import Record, run
from data_prep.problems import Problem, Unusable, prepare, text_in
from data_prep.sources import Source, source_parser

SOURCE = Source("openai/gsm8k", "main/{split}-00000-of-00001.parquet", ("train", "test"))
INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'  # verl's, so results compare


def final_number(solution: str) -> str:
    _, marker, final = solution.rpartition("####")
    if not marker or not final.strip():
        raise Unusable("the answer must end with '#### NUMBER'")
    return final.strip().replace(",", "")


def to_problem(record: Record) -> Problem:
    question, answer = text_in(record, "question"), text_in(record, "answer")
    return Problem(f"{question} {INSTRUCTION}", final_number(answer), {"answer": answer, "question": question})


def main() -> None:
    run(source_parser("gsm8k", __doc__), partial(prepare, SOURCE, SOURCE.repository, to_problem))


if __name__ == "__main__":
    main()
