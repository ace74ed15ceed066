"""A run's whole reward: the user's function or the built-in ones, then the weighted sum of parts."""

import inspect
import traceback
from collections.abc import Sequence
from dataclasses import replace

from rlcore.errors import UserError, suggest
from rlcore.rewards.built_in import built_in_grade, layout_parts, score_of_failure
from rlcore.rewards.custom import CustomReward
from rlcore.rewards.graders import grader_name
from rlcore.rewards.grades import failed, grade_from
from rlcore.rewards.layout import LAYOUT_PARTS
from rlcore.rewards.registered import REWARDS, load_plugins
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import Grade, Response
from rlcore.user_code import describe


class Scorer:
    def __init__(self, custom: CustomRewardSettings, settings: RewardSettings, plugins: Sequence[str] = ()) -> None:
        self._settings = settings
        load_plugins(plugins)
        self._registered = {
            name: CustomReward(function, name, getattr(inspect.getmodule(function), "__file__", None))
            for name, function in REWARDS.items()
        }
        self._custom = CustomReward.load(custom, settings) if custom.path else None
        known = ["accuracy", *LAYOUT_PARTS, *REWARDS]
        unknown = [name for name in settings.function_weights if name not in known]
        if unknown and not (self._custom or REWARDS):  # a function's dict may have any part
            raise UserError(
                f"reward.weights.{unknown[0]} is no part of the reward.{suggest(unknown[0], known)} "
                f"The built-in parts are {', '.join(known)}."
            )

    def grade(self, responses: Sequence[Response]) -> list[Grade]:
        """Never raises. An error fails all the responses of the call."""
        grades = _ask(self._custom, responses) if self._custom else map(self._by_source, responses)
        return [self._weigh(response, grade) for response, grade in zip(responses, grades, strict=True)]

    def _by_source(self, response: Response) -> Grade:
        name = grader_name(response.data_source, self._settings)
        if name is None:  # unless a reward model scores it, such a source is refused before the run
            return Grade(0.0)
        if name in self._registered:
            return _ask(self._registered[name], [response])[0]
        try:
            return built_in_grade(name, response, self._settings)
        except BaseException as error:
            return replace(_failure(error), score=score_of_failure(self._settings, response.cut_off))

    def _weigh(self, response: Response, grade: Grade) -> Grade:
        weights = self._settings.function_weights
        if not weights or grade.error:
            return grade
        parts = {"accuracy": grade.score, "acc": grade.accuracy}
        parts |= layout_parts(response, weights)
        for name in weights.keys() & self._registered.keys():
            (own,) = _ask(self._registered[name], [response])
            if own.error:
                return own
            parts |= {f"{name}/{part}": value for part, value in own.parts.items() if part != "acc"} | {name: own.score}
        parts |= grade.parts
        if missing := [name for name in weights if name not in parts]:
            return failed(f"it returned no finite {missing[0]!r}, which reward.weights names")
        return replace(grade, score=sum(weight * parts[name] for name, weight in weights.items()), parts=parts)


def _ask(reward: CustomReward, responses: Sequence[Response]) -> list[Grade]:
    try:
        return [grade_from(result) for result in reward(responses)]
    except BaseException as error:  # some graders' time-outs are not Exceptions
        return [_failure(error, reward.file)] * len(responses)


def _failure(error: BaseException, file: str | None = None) -> Grade:
    traceback.print_exception(error)
    return failed(f"it raised {describe(error, file)}")
