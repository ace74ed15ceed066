"""The built-in rewards, and which of them a data source gets."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlcore.rewards import answers, countdown, numeric
from rlcore.rewards.registered import REWARDS
from rlcore.rewards.verdict import NO_ANSWER, Verdict, accepted_answers, judged
from rlcore.settings.schema.reward import RewardSettings


@dataclass(frozen=True)
class Grader:
    judge: Callable[[str, Any], Verdict]  # from a response and its ground truth
    check: Callable[[Any], object]  # raises BadGroundTruth; quick enough for every row
    form: str  # how a response gives the answer {}


def _maths(find_answer: Callable[[str], str | None], solution: str, ground_truth: Any) -> Verdict:
    from rlcore.rewards import maths  # only runs that need sympy wait for it

    return maths.judge(find_answer(solution), ground_truth)


def _exact(solution: str, ground_truth: Any) -> Verdict:
    right = [" ".join(text.split()) for text in accepted_answers(ground_truth)]
    marked = answers.boxed_or_tagged(solution) or solution.rpartition("####")[2]
    whole, answer = (" ".join(text.split()) for text in (solution, marked))
    return judged(True, whole) if whole in right else judged(answer in right, answer) if answer else NO_ANSWER


GRADERS = {
    "gsm8k": Grader(numeric.marked_number, numeric.right_numbers, "#### {}"),
    "last_number": Grader(numeric.last_number, numeric.right_numbers, "{}"),
    "math": Grader(partial(_maths, answers.boxed_or_tagged), accepted_answers, "\\boxed{{{}}}"),
    "math_dapo": Grader(partial(_maths, answers.labelled_or_boxed), accepted_answers, "Answer: {}"),
    "countdown": Grader(countdown.judge, countdown.puzzle, "<answer>{}</answer>"),
    "exact": Grader(_exact, accepted_answers, "{}"),
}

BY_DATA_SOURCE = {
    "openai/gsm8k": "gsm8k",
    **dict.fromkeys(["lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"], "math"),
    **dict.fromkeys(["math_dapo", "math_dapo_reasoning", "math"], "math_dapo"),
    "gsm8k_boxed": "math",
    "countdown": "countdown",
    "arithmetic": "last_number",
}
_MATHS_FAMILIES = ("aime", "numina_")


def grader_name(data_source: str, settings: RewardSettings) -> str | None:
    """Of a built-in reward or a plugin's. None if the source has neither."""
    if data_source in REWARDS:
        return data_source
    own = "math_dapo" if data_source.startswith(_MATHS_FAMILIES) else BY_DATA_SOURCE.get(data_source)
    name = own or settings.default
    return "last_number" if name == "gsm8k" and settings.gsm8k_method == "flexible" else name


def slow_modules(graders: Collection[str]) -> list[str]:
    """What a process should import ahead, so that it does not count against a grade's deadline."""
    return ["rlcore.rewards.maths"] if any(name.startswith("math") for name in graders) else []
