"""Joins the turns of an episode into training rows."""

from collections.abc import Sequence
from dataclasses import dataclass

from rlcore.batching.kept_sets import KeptSets
from rlcore.types import Completion, Images, TrainingRow


@dataclass(frozen=True)
class Turn:
    """One call of the engine: all the tokens that it was given, and those that it sampled."""

    prompt_ids: list[int]
    completion: Completion
    images: Images = ()


def training_rows(turns: Sequence[Turn]) -> list[TrainingRow]:
    """A turn continues the longest row that its prompt extends. A turn that extends none starts a new one.

    So every sampled token is trained on once, after exactly the tokens that the engine saw before it. Rows are in the
    order of their last turns, so the episode's last sampled token ends the last row.
    """
    rows: list[TrainingRow] = []
    for turn in turns:
        extended = [(_length(row), index) for index, row in enumerate(rows) if _extends(turn, row)]
        if extended:
            _, index = max(extended)
            row = rows.pop(index)
        else:
            row = TrainingRow(turn.prompt_ids, response_ids=[], loss_mask=[], logprobs=[], weight_versions=[])
        rows.append(_extended(row, turn))
    return rows


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _length(row: TrainingRow) -> int:
    return len(row.prompt_ids) + len(row.response_ids)


def _extends(turn: Turn, row: TrainingRow) -> bool:
    """Two images of one size have the same tokens, so the images are compared too."""
    ids = turn.prompt_ids
    start = len(row.prompt_ids)
    has_tokens = ids[start : _length(row)] == row.response_ids and ids[:start] == row.prompt_ids
    return has_tokens and turn.images[: len(row.images)] == row.images


def _extended(row: TrainingRow, turn: Turn) -> TrainingRow:
    """Appends tokens that the engine was given, which are masked, and then those that it sampled."""
    given_ids = turn.prompt_ids[_length(row) :]
    completion = turn.completion
    given = len(given_ids)
    kept_sets = None
    if completion.kept_sets is not None:
        earlier = KeptSets.unrecorded(len(row.response_ids)) if row.kept_sets is None else row.kept_sets
        kept_sets = KeptSets.join([earlier, KeptSets.unrecorded(given), completion.kept_sets])
    penalty_starts = None
    if row.penalty_starts or completion.penalty_starts:
        earlier_starts = row.penalty_starts or [0] * len(row.response_ids)
        penalty_starts = earlier_starts + [0] * given + (completion.penalty_starts or [0] * len(completion.token_ids))
    return TrainingRow(
        prompt_ids=row.prompt_ids,
        response_ids=row.response_ids + given_ids + completion.token_ids,
        loss_mask=row.loss_mask + [False] * given + [True] * len(completion.token_ids),
        logprobs=row.logprobs + [0.0] * given + completion.logprobs,
        weight_versions=row.weight_versions + completion.weight_versions[:1] * given + completion.weight_versions,
        kept_sets=kept_sets,
        penalty_starts=penalty_starts,
        images=turn.images,
    )
