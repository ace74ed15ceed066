"""Makes a training row from what a verl agent loop returns, and checks it against what the engine sampled."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rlcore.batching.kept_sets import KeptSets
from rlcore.errors import UserError
from rlcore.turns import Turn
from rlcore.types import TrainingRow


class LoopOutputError(UserError):
    """An agent loop returned tokens that cannot be trained on. Running it again is unlikely to help."""


def row_of_output(output: Any, turns: Sequence[Turn], max_response_length: int) -> tuple[TrainingRow, bool]:
    """The row of an `AgentLoopOutput`, and whether its response was cut short.

    The log-probs, kept sets and weight versions are those of the `turns`, whatever the loop reports.
    """
    if len(output.response_mask) != len(output.response_ids) or not set(output.response_mask) <= {0, 1}:
        raise LoopOutputError(
            f"response_mask must have a 0 or a 1 for each of the {len(output.response_ids)} response_ids, "
            f"and has {len(output.response_mask)} values, among them {sorted(set(output.response_mask))[:5]}."
        )
    if not output.prompt_ids:
        raise LoopOutputError("prompt_ids is empty. Return the tokens that the first call of generate was given.")
    if any((getattr(output, "multi_modal_data", None) or {}).values()):
        raise LoopOutputError("multi_modal_data has images, videos or sounds, and only text can be trained on.")
    prompt_ids = list(output.prompt_ids)
    response_ids = list(output.response_ids[:max_response_length])
    loss_mask = [bool(flag) for flag in output.response_mask[:max_response_length]]
    sampled = _sampled_places(prompt_ids + response_ids, turns)
    logprobs = [0.0] * len(response_ids)
    versions = [0] * len(response_ids)
    version = max((version for turn in turns for version in turn.completion.weight_versions), default=0)
    truncated = len(output.response_ids) > max_response_length
    trained = [index for index, flag in enumerate(loss_mask) if flag]
    for index in trained:
        if len(prompt_ids) + index not in sampled:
            raise LoopOutputError(
                f"response_mask is 1 for token {index} of the response, which the model did not sample after the "
                "tokens that precede it there. Keep generate's token_ids as they are, without decoding and encoding "
                "them, pass it the whole sequence so far, and give every other token the mask 0. If the loop rewrites "
                "its history, return a list with one AgentLoopOutput for each context."
            )
    for index in reversed(range(len(response_ids))):  # a masked token has the version of the next sampled one
        if loss_mask[index]:
            turn, offset = sampled[len(prompt_ids) + index]
            logprobs[index] = turn.completion.logprobs[offset]
            version = turn.completion.weight_versions[offset]
        versions[index] = version
    if trained:
        turn, offset = sampled[len(prompt_ids) + trained[-1]]
        is_cut = len(response_ids) == max_response_length and offset < len(turn.completion.token_ids) - 1
        truncated = truncated or is_cut or turn.completion.finish_reason == "length"
    sources = [sampled[len(prompt_ids) + index] if flag else None for index, flag in enumerate(loss_mask)]
    kept_sets = _kept_sets(sources) if any(turn.completion.kept_sets is not None for turn in turns) else None
    starts = None
    if any(turn.completion.penalty_starts for turn in turns):
        starts = [(source[0].completion.penalty_starts or ())[source[1]] if source else 0 for source in sources]
    return TrainingRow(prompt_ids, response_ids, loss_mask, logprobs, versions, kept_sets, starts), truncated


def _kept_sets(sources: Sequence[tuple[Turn, int] | None]) -> KeptSets:
    """`sources` has the turn that sampled each token and the token's place in it, or None for a masked token."""

    def run_of(numbered: tuple[int, tuple[Turn, int] | None]) -> tuple[int, int] | None:
        index, source = numbered
        return source and (id(source[0]), source[1] - index)

    parts = []
    for _, members in groupby(enumerate(sources), run_of):
        run = [source for _, source in members]
        if run[0] is None:
            parts.append(KeptSets.unrecorded(len(run)))
        else:
            turn, offset = run[0]
            assert turn.completion.kept_sets is not None
            parts.append(turn.completion.kept_sets.runs([(offset, offset + len(run))]))
    return KeptSets.join(parts)


def _sampled_places(ids: list[int], turns: Sequence[Turn]) -> dict[int, tuple[Turn, int]]:
    """For each place in `ids` whose token was sampled after all those before it: the turn, and the place in that."""
    matches = []
    for turn in turns:
        start = len(turn.prompt_ids)
        if ids[:start] == turn.prompt_ids:
            pairs = list(zip(ids[start:], turn.completion.token_ids, strict=False))
            length = next((offset for offset, (kept, drawn) in enumerate(pairs) if kept != drawn), len(pairs))
            matches.append((start, length, turn))
    # Several samples of one prompt may begin alike. The loop kept the one that matches furthest.
    matches.sort(key=lambda match: match[:2])
    return {start + offset: (turn, offset) for start, length, turn in matches for offset in range(length)}
