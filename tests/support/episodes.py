"""Episodes that no engine made."""

from rlcore.turns import Turn, training_rows
from rlcore.types import UNGRADED, Completion, Episode, Task


def single_turn(grade=UNGRADED, group=0, source="x", tokens=1, finish="stop", task=None, token_ids=None):
    task = task or Task([1], source, "1", {})
    token_ids = token_ids or [1] * tokens
    completion = Completion(0, token_ids, [0.0] * len(token_ids), [0] * len(token_ids), finish)
    return Episode(group, task, training_rows([Turn(task.prompt_ids, completion, task.images)]), finish, grade=grade)
