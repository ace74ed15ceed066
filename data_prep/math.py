"""Writes MATH (Hendrycks et al. 2021) as train.parquet and test.parquet."""

from functools import partial

from data_prep.command import Record, run
from data_prep.problems import Problem, Unusable, prepare, text_in
from data_prep.sources import Source, source_parser
from rlcore.data.formats.columns import Columns
from rlcore.rewards.built_in.answers import last_boxed

COLUMNS = Columns("problem", others=("answer", "solution", "level", "type", "subject"))
SOURCE = Source("DigitalLearningGmbH/MATH-lighteval", "data/{split}-00000-of-00001.parquet", ("train", "test"), COLUMNS)
INSTRUCTION = "Let's think step by step and output the final answer within \\boxed{}."  # verl's, so results compare


def boxed_answer(solution: str) -> str:
    answer = last_boxed(solution)
    if not answer:
        raise Unusable("the solution's last \\boxed{} is empty, open or missing")
    return answer


def boxed_problem(record: Record, answer: str) -> Problem:
    labels = {name: str(record[name]) for name in ("level", "type", "subject") if record.get(name) is not None}
    return Problem(f"{text_in(record, 'problem')} {INSTRUCTION}", answer, labels)


def to_problem(record: Record) -> Problem:
    return boxed_problem(record, boxed_answer(text_in(record, "solution")))


def main() -> None:
    run(source_parser("math", __doc__), partial(prepare, SOURCE, SOURCE.repository, to_problem))


if __name__ == "__main__":
    main()
