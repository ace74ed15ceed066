"""Calls a user's reward functions, each in verl's form or in TRL's, and adds up their results."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlcore.errors import UserError, suggest
from rlcore.rewards.arguments import Arguments, SignatureMismatch
from rlcore.rewards.built_in.final_answer import grading
from rlcore.rewards.event_loop import RewardLoop
from rlcore.rewards.trl_form import TrlArguments, has_trl_form
from rlcore.settings.schema.reward import CustomRewardSettings, RewardSettings
from rlcore.types import NOT_APPLICABLE, Grade, Response
from rlcore.user_code import load_module

_NAME_OF_ACCURACY = re.compile(r"accura|correct|(?<![a-z])acc(?![a-z])", re.IGNORECASE)


class CustomReward:
    """A user's reward function, with the calling convention that its signature and the reward manager ask for."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        file: str | None,
        columns: Collection[str],
        manager: str = "naive",
        options: Mapping[str, Any] | None = None,
        experiment_name: str | None = None,
    ) -> None:
        """Raises UserError if the function cannot be called as a reward on data that has these `columns`."""
        self._function = function
        self.name = name
        self.file = file
        self.has_trl_form = manager != "prime" and has_trl_form(function)
        self.arguments: Arguments | TrlArguments
        try:
            if self.has_trl_form:
                self.arguments = TrlArguments(function, options or {}, columns)
            else:
                self.arguments = Arguments(function, name, manager, options or {}, columns, experiment_name)
        except SignatureMismatch as mismatch:
            place = f" in {file}" if file else ""
            raise UserError(f"{name}{place} cannot be called as a reward: {mismatch}") from None

    async def call(self, responses: Sequence[Response], loop: RewardLoop) -> list[Any]:
        """Calls the function once, and returns its result for each response. Only `takes_lists` allows several."""
        positional, keywords = self.arguments.build(responses)
        with grading(*responses):
            result = await loop.call_outside_loop(partial(self._function, *positional, **keywords))
            while inspect.isawaitable(result):  # an `async` decorator may hand on a coroutine without awaiting it
                result = await result
        return self.arguments.results(result, len(responses), keywords)


def load_rewards(
    custom: CustomRewardSettings, settings: RewardSettings, columns: Collection[str]
) -> list[CustomReward]:
    """Imports the user's reward file, and wraps the functions that the settings name."""
    module = load_module(str(custom.path), "reward file", "custom_reward_function.path")
    file = module.__file__
    functions: dict[str, Callable[..., Any]] = {}
    for name in custom.names:
        found = getattr(module, name, None)
        if callable(found):
            functions[name] = found
        elif isinstance(found, list | tuple) and found and all(map(callable, found)):
            functions |= name_functions(found, taken=functions)
        else:
            defined = [key for key, value in vars(module).items() if callable(value)]
            raise UserError(
                f"{file or custom.path} has no function {name}.{suggest(name, defined)} "
                "Correct custom_reward_function.name."
            )
    manager = settings.reward_manager.name
    options = (settings.reward_kwargs if manager == "batch" else {}) | custom.reward_kwargs
    # An option that no function takes goes to all of them, so that it is refused.
    unwanted = [key for key in options if not any(_takes(function, key) for function in functions.values())]
    rewards = []
    for name, function in functions.items():
        own = {key: value for key, value in options.items() if _takes(function, key) or key in unwanted}
        rewards.append(
            CustomReward(function, name, file, columns, manager, own, settings.reward_manager.experiment_name)
        )
    return rewards


def name_functions(
    functions: Iterable[Callable[..., Any]], taken: Collection[str] = ()
) -> dict[str, Callable[..., Any]]:
    """Gives each function the name under which it is logged and weighted. A repeated name gets a number."""
    named: dict[str, Callable[..., Any]] = {}
    for function in functions:
        own = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        own = own if own.isidentifier() else "reward"
        name = own
        number = 1
        while name in named or name in taken:
            number += 1
            name = f"{own}_{number}"
        named[name] = function
    return named


def add_up_grades(grades: Mapping[str, Grade]) -> Grade:
    """Sums the grades that several functions gave one response, by the function's name, and keeps each as a part.

    The accuracy is that of the only function, or of the only one whose name says that it measures correctness.
    """
    for name, grade in grades.items():
        if grade.error:
            return replace(grade, error=re.sub(r"\Ait\b", name, grade.error))
    applied = {name: grade for name, grade in grades.items() if grade.applies}
    if not applied:
        return NOT_APPLICABLE
    parts: dict[str, float] = {}
    texts: dict[str, str] = {}
    for name, grade in applied.items():
        prefix = f"{name}/" if len(grades) > 1 else ""
        parts |= {prefix + part: value for part, value in grade.parts.items() if part != "acc"} | {name: grade.score}
        texts |= {prefix + key: text for key, text in grade.texts.items()}
    candidates = [name for name in grades if len(grades) == 1 or _NAME_OF_ACCURACY.search(name)]
    if len(candidates) == 1 and candidates[0] in applied:
        parts["acc"] = applied[candidates[0]].accuracy
    answer = next((grade.answer for grade in applied.values() if grade.answer is not None), None)
    return Grade(sum(grade.score for grade in applied.values()), parts, answer=answer, texts=texts)


def _takes(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters
    return keyword in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())
