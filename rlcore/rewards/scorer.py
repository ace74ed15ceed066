"""A run's whole reward: the user's function or the built-in ones, then the weighted sum of parts."""

import traceback
from collections.abc import Sequence
from dataclasses import replace

from rlcore.errors import UserError, suggest
from rlcore.rewards import custom as custom_rewards
from rlcore.rewards.graders import GRADERS, grader_name
from rlcore.rewards.grades import failed, grade_from
from rlcore.rewards.layout import LAYOUT_PARTS
from rlcore.rewards.verdict import Outcome
from rlcore.settings.schema import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response


class Scorer:
    def __init__(self, custom: CustomRewardSettings, settings: RewardSettings) -> None:
        self._settings = settings
        self._custom = custom_rewards.CustomReward(custom, settings) if custom.path else None
        known = ["accuracy", *LAYOUT_PARTS]
        if not self._custom and (unknown := [name for name in settings.weights if name not in known]):
            raise UserError(
                f"reward.weights.{unknown[0]} is no part of the reward.{suggest(unknown[0], known)} "
                f"The built-in parts are {', '.join(known)}."
            )

    def grade(self, responses: Sequence[Response]) -> list[Grade]:
        """Never raises. An error fails all the responses of the call."""
        try:
            if self._custom:
                grades = [grade_from(result) for result in self._custom(responses)]
            else:
                grades = [self._built_in(response) for response in responses]
        except BaseException as error:  # some graders' time-outs are not Exceptions
            traceback.print_exc()
            return [failed(f"it raised {(self._custom or custom_rewards).describe(error)}")] * len(responses)
        return [self._weigh(response, grade) for response, grade in zip(responses, grades, strict=True)]

    def _built_in(self, response: Response) -> Grade:
        name = grader_name(response.data_source, self._settings)
        assert name is not None  # such sources are refused before the run
        verdict = GRADERS[name].judge(response.text, response.ground_truth)
        parts = {"acc": verdict.outcome == "correct", "wrong_format": verdict.outcome in ("no_answer", "unparsable")}
        score = outcome_score(self._settings, verdict.outcome, response.cut_off)
        return Grade(score, {part: float(value) for part, value in parts.items()}, answer=verdict.answer)

    def _weigh(self, response: Response, grade: Grade) -> Grade:
        weights = self._settings.weights
        if not weights or grade.error:
            return grade
        layout = {name: score(response.text) for name, score in LAYOUT_PARTS.items() if name in weights}
        parts = {"accuracy": grade.score, "acc": grade.accuracy} | layout | grade.parts
        if missing := [name for name in weights if name not in parts]:
            return failed(f"it returned no finite {missing[0]!r}, which reward.weights names")
        return replace(grade, score=sum(weight * parts[name] for name, weight in weights.items()), parts=parts)


def outcome_score(settings: RewardSettings, outcome: Outcome, cut_off: bool) -> float:
    own: float | None = getattr(settings.outcomes.cut_off, outcome) if cut_off else None
    return getattr(settings.outcomes.finished, outcome) if own is None else own


def score_of_failure(settings: RewardSettings, cut_off: bool) -> float:
    """What a built-in reward's failed grade counts for. The answer caused it, so it is an unparsable one."""
    weight = settings.weights.get("accuracy", 0.0) if settings.weights else 1.0
    return weight * outcome_score(settings, "unparsable", cut_off)
