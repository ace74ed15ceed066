"""From the turns of an episode to its training rows."""

from rlcore.turns import Turn, training_rows
from rlcore.types import Completion, TrainingRow


def turn(prompt_ids, token_ids, version):
    return Turn(prompt_ids, Completion(0, token_ids, [-1.0] * len(token_ids), [version] * len(token_ids), "stop"))


def test_a_turn_that_extends_the_last_continues_its_row_and_any_other_starts_one():
    turns = [turn([1, 2], [3, 4], 0), turn([1, 2, 3, 4, 9], [5], 1), turn([1, 2, 4, 9, 5], [6], 1)]
    assert training_rows(turns) == [
        TrainingRow([1, 2], [3, 4, 9, 5], [True, True, False, True], [-1, -1, 0, -1], [0, 0, 1, 1]),
        TrainingRow([1, 2, 4, 9, 5], [6], [True], [-1], [1]),
    ]
