"""Computes a run's reward: the user's function or the built-in ones, and then the weighted sum of parts."""

import asyncio
import inspect
import traceback
from collections.abc import Awaitable, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rlcore.errors import UserError, suggest
from rlcore.rewards.built_in.graders import GRADERS, grader_name
from rlcore.rewards.built_in.layout import LAYOUT_PARTS
from rlcore.rewards.built_in.scores import built_in_grade, layout_parts, score_of_failure
from rlcore.rewards.code.current_sandbox import current_sandbox, use_settings
from rlcore.rewards.custom import CustomReward, add_up_grades, load_rewards
from rlcore.rewards.event_loop import RewardLoop
from rlcore.rewards.grades import SERVICE_UNAVAILABLE, failed, grade_from
from rlcore.rewards.registered import REWARDS, load_plugins
from rlcore.rewards.retries import Retrier, RetriesExhausted
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import NOT_APPLICABLE, Grade, Response
from rlcore.user_code import describe


@dataclass(frozen=True)
class RewardNeeds:
    """What a run's reward functions take, which their signatures tell."""

    columns: set[str] = field(default_factory=set)
    asked_columns: set[str] = field(default_factory=set)  # those among them whose images are sent, if they have any
    groups: bool = False  # a prompt's responses, in one call
    details: bool = False  # `Response.details`
    environments: bool = False
    ground_truth: bool = False


class Scorer:
    def __init__(
        self,
        custom: CustomRewardSettings,
        settings: RewardSettings,
        plugins: Sequence[str] = (),
        columns: Collection[str] = (),
        loop: RewardLoop | None = None,
        retry: bool = False,
    ) -> None:
        """`columns` has the column names of the data. With `retry`, connection errors and rate limits are retried."""
        self._settings = settings
        self._loop = loop or RewardLoop()
        asyncio.set_event_loop(self._loop)  # for a client that the user's file makes as it loads
        use_settings(settings)
        self._code_threads = ThreadPoolExecutor(current_sandbox().max_concurrent)
        load_plugins(plugins)
        self._registered = {
            name: CustomReward(function, name, getattr(inspect.getmodule(function), "__file__", None), columns)
            for name, function in REWARDS.items()
        }
        self._custom = load_rewards(custom, settings, columns) if custom.path else []
        # One function in verl's form gives the grade as it is. Otherwise each function is a part of the reward.
        is_sum = len(self._custom) > 1 or any(reward.has_trl_form for reward in self._custom)
        self._summed = [reward.name for reward in self._custom] if is_sum else []
        self._check_weights()
        rewards = [*self._custom, *self._registered.values()]
        self.needs = RewardNeeds(
            columns={column for reward in rewards for column in reward.arguments.used_columns},
            asked_columns={column for reward in rewards for column in reward.arguments.asked_columns},
            groups=any(reward.arguments.takes_lists for reward in self._custom),
            details=any(reward.has_trl_form for reward in rewards),
            environments=any(reward.arguments.takes_environments for reward in rewards),
            ground_truth=any(reward.arguments.takes_ground_truth for reward in self._custom),
        )
        self._retriers = {reward: Retrier(self._loop.back_off) for reward in rewards} if retry else {}

    def grade(self, responses: Sequence[Response]) -> list[Grade]:
        """Runs `grade_async` to completion. It never raises: an error becomes a failed grade."""
        try:
            return self._loop.run(self.grade_async(responses))
        except BaseException as error:  # a signal handler has raised it while the loop was waiting
            return [_failure(error)] * len(responses)

    async def grade_async(self, responses: Sequence[Response]) -> list[Grade]:
        """Grades the responses, on the scorer's loop. An error fails only the responses of the call that raised it."""
        slots = asyncio.Semaphore(self._settings.max_concurrency)

        async def call_for_one(reward: CustomReward, response: Response) -> Grade:
            async with slots:
                return (await self._call_reward(reward, [response]))[0]

        async def call_for_all(reward: CustomReward) -> list[Grade]:
            if reward.arguments.takes_lists:
                return await self._call_reward(reward, responses)
            return await asyncio.gather(*(call_for_one(reward, response) for response in responses))

        async def finish(response: Response, *own: Grade) -> Grade:
            async with slots:
                if self._summed:
                    grade = add_up_grades(dict(zip(self._summed, own, strict=True)))
                else:
                    grade = own[0] if own else await self._grade_one(response)
                return await self._apply_weights(response, grade)

        grades_by_function = await asyncio.gather(*map(call_for_all, self._custom))
        return await asyncio.gather(*map(finish, responses, *grades_by_function))

    def _check_weights(self) -> None:
        weights = self._settings.function_weights
        known = ["accuracy", *LAYOUT_PARTS, *REWARDS, *self._summed]
        unknown = [name for name in weights if name not in known]
        may_have_any_part = REWARDS or not all(reward.has_trl_form for reward in self._custom)  # in the dict it returns
        if unknown and not may_have_any_part:
            raise UserError(
                f"reward.weights.{unknown[0]} is not a part of the reward.{suggest(unknown[0], known)} "
                f"The {'' if self._summed else 'built-in '}parts are {', '.join(known)}."
            )
        weighs_the_sum = "accuracy" in weights and "accuracy" not in self._summed
        left_out = [name for name in self._summed if not any(f"{part}/".startswith(f"{name}/") for part in weights)]
        if weights and len(self._summed) > 1 and left_out and not weighs_the_sum:
            raise UserError(
                f"reward.weights leaves out the function {left_out[0]}. Set reward.weights.{left_out[0]}=1, "
                "or 0 to only log it."
            )

    async def _grade_one(self, response: Response) -> Grade:
        name = grader_name(response.data_source, self._settings)
        reward = self._registered.get(name or "")
        if reward:
            return (await self._call_reward(reward, [response]))[0]
        has_no_answer = response.ground_truth is None and not self._settings.needs_accuracy
        if name is None or has_no_answer:  # where a row needs a reward function, this one was refused before the run
            return Grade(0.0) if self._settings.required else NOT_APPLICABLE
        try:
            if GRADERS[name].runs_code:
                return await self._grade_program(name, response)
            return built_in_grade(name, response, self._settings)
        except BaseException as error:
            return replace(_failure(error), score=score_of_failure(self._settings, response.cut_off))

    async def _grade_program(self, name: str, response: Response) -> Grade:
        """The sandbox limits each test, so neither a queue of programs nor a loaded machine uses up the deadline."""
        grading = self._loop.run_in_executor(self._code_threads, built_in_grade, name, response, self._settings)
        return await self._loop.without_deadline(grading)

    async def _apply_weights(self, response: Response, grade: Grade) -> Grade:
        """Adds the parts that `reward.weights` names, and replaces the score by their weighted sum."""
        weights = self._settings.function_weights
        has_other_parts = any(name in LAYOUT_PARTS or name in self._registered for name in weights)
        if not weights or grade.error or not (grade.applies or has_other_parts):
            return grade
        parts = {"accuracy": grade.score, "acc": grade.accuracy}
        if self._summed:  # a sum of functions is no accuracy
            parts = {name: value for name, value in parts.items() if name in weights and name not in self._summed}
        parts |= layout_parts(response, weights)
        texts = dict(grade.texts)
        for name in filter(self._registered.__contains__, weights):
            (own,) = await self._call_reward(self._registered[name], [response])
            texts |= {f"{name}/{key}": text for key, text in own.texts.items()}
            if own.error:
                return replace(own, texts=texts)
            parts |= {f"{name}/{part}": value for part, value in own.parts.items() if part != "acc"} | {name: own.score}
        parts |= grade.parts
        if missing := [name for name in weights if name not in parts and name not in self._summed]:
            return replace(failed(f"it returned no finite {missing[0]!r}, which reward.weights names"), texts=texts)
        score = sum(weight * parts.get(name, 0.0) for name, weight in weights.items())
        return replace(grade, score=score, parts=parts, texts=texts, applies=True)

    async def _call_reward(self, reward: CustomReward, responses: Sequence[Response]) -> list[Grade]:
        attempt: Callable[[], Awaitable[list[Any]]] = partial(reward.call, responses, self._loop)
        retrier = self._retriers.get(reward)
        try:
            results = await (retrier.call(attempt) if retrier else attempt())
        except RetriesExhausted as exhausted:
            last = _failure(exhausted.last_error, reward.file)
            return [failed(f"{SERVICE_UNAVAILABLE}: on attempt {exhausted.attempts} {last.error}")] * len(responses)
        except BaseException as error:  # some graders' time-outs are not Exceptions
            return [_failure(error, reward.file)] * len(responses)
        return [self._read_result(result, reward.file) for result in results]

    def _read_result(self, result: Any, file: str | None) -> Grade:
        if result is NOT_APPLICABLE:
            return NOT_APPLICABLE
        try:
            return grade_from(result, needed=self._settings.function_weights)
        except Exception as error:  # the result's own methods can raise anything
            return _failure(error, file)


def _failure(error: BaseException, file: str | None = None) -> Grade:
    if isinstance(error, RuntimeError) and isinstance(error.__cause__, StopIteration):
        error = error.__cause__  # Python wraps it as it passes through a coroutine
    try:
        traceback.print_exception(error)
        return failed(f"it raised {describe(error, file)}")
    except Exception:  # the error's message cannot be made, or the reward has closed stderr
        return failed(f"it raised {type(error).__name__}")
