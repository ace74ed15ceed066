"""Joins the turns of an episode into training rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlcore.types import Completion, TrainingRow


@dataclass(frozen=True)
class Turn:
    """One call of the engine: all the tokens that it was given, and those that it sampled."""

    prompt_ids: list[int]
    completion: Completion


def training_rows(turns: Sequence[Turn]) -> list[TrainingRow]:
    """A turn whose prompt extends the previous turn's tokens continues its row. Any other turn starts a new one.

    So every sampled token is trained on after exactly the tokens that the engine saw before it.
    """
    rows: list[TrainingRow] = []
    for turn in turns:
        so_far = rows[-1].prompt_ids + rows[-1].response_ids if rows else None
        if so_far is not None and turn.prompt_ids[: len(so_far)] == so_far:
            rows[-1] = _extended(rows[-1], turn.prompt_ids[len(so_far) :], turn.completion)
        else:
            empty = TrainingRow(turn.prompt_ids, response_ids=[], loss_mask=[], logprobs=[], weight_versions=[])
            rows.append(_extended(empty, [], turn.completion))
    return rows


def _extended(row: TrainingRow, given_ids: list[int], completion: Completion) -> TrainingRow:
    """Appends tokens that the engine was given, which are masked, and then those that it sampled."""
    given = len(given_ids)
    return TrainingRow(
        prompt_ids=row.prompt_ids,
        response_ids=row.response_ids + given_ids + completion.token_ids,
        loss_mask=row.loss_mask + [False] * given + [True] * len(completion.token_ids),
        logprobs=row.logprobs + [0.0] * given + completion.logprobs,
        weight_versions=row.weight_versions + completion.weight_versions[:1] * given + completion.weight_versions,
    )
