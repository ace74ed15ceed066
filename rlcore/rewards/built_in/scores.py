"""Turns the verdict of a built-in reward into a grade."""

from collections.abc import Collection

from rlcore.chat.tags import THINK
from rlcore.rewards.built_in.final_answer import grading
from rlcore.rewards.built_in.graders import GRADERS
from rlcore.rewards.built_in.layout import LAYOUT_PARTS, thinks_then_boxes
from rlcore.rewards.built_in.verdict import Outcome
from rlcore.settings.schema.reward import RewardSettings
from rlcore.types import Grade, Response


def built_in_grade(name: str, response: Response, settings: RewardSettings) -> Grade:
    """Grades `response` with the built-in reward `name`. Of several turns, only the policy's last one counts."""
    response = response.last_turn or response
    with grading(response):
        verdict = GRADERS[name].judge(response.text, response.ground_truth)
    parts = {"acc": verdict.outcome == "correct", "wrong_format": verdict.outcome in ("no_answer", "unparsable")}
    score = outcome_score(settings, verdict.outcome, response.cut_off)
    score += verdict.partial_credit * (outcome_score(settings, "correct", response.cut_off) - score)
    if share := GRADERS[name].layout_share:
        score = (1 - share) * score + share * thinks_then_boxes(_with_opening_tag(response))
    return Grade(score, {part: float(value) for part, value in parts.items()}, answer=verdict.answer)


def layout_parts(response: Response, names: Collection[str]) -> dict[str, float]:
    """Scores the layout of `response`, for each layout reward among `names`."""
    text = _with_opening_tag(response.last_turn or response)
    return {name: score(text) for name, score in LAYOUT_PARTS.items() if name in names}


def _with_opening_tag(response: Response) -> str:
    """A `<think>` that the prompt wrote counts as the start of the response."""
    return THINK + response.text if response.starts_in_thinking else response.text


def outcome_score(settings: RewardSettings, outcome: Outcome, cut_off: bool) -> float:
    """Returns the score that `reward.outcomes` gives this outcome. `cut_off` means the response was truncated."""
    own: float | None = getattr(settings.outcomes.cut_off, outcome) if cut_off else None
    return getattr(settings.outcomes.finished, outcome) if own is None else own


def score_of_failure(settings: RewardSettings, cut_off: bool) -> float:
    """Returns the score when a built-in reward fails. The answer caused the failure, so it counts as unparsable."""
    weight = settings.weights.get("accuracy", 0.0) if settings.weights else 1.0
    return weight * outcome_score(settings, "unparsable", cut_off)
