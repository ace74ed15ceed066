"""The built-in rewards, and which of them a data source gets."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlcore.rewards.built_in import answers, countdown, numeric
from rlcore.rewards.built_in.final_answer import FinalAnswer, final_answer
from rlcore.rewards.built_in.ground_truths import maths_answers
from rlcore.rewards.built_in.markup import without_markdown
from rlcore.rewards.built_in.verdict import NO_ANSWER, Verdict, accepted_answers, judged
from rlcore.rewards.code import judge as code
from rlcore.rewards.code.cases import read_cases
from rlcore.rewards.registered import REWARDS
from rlcore.settings.schema.reward import RewardSettings

_LATEX_TEXT = re.compile(r"\A\\text(?:bf)?\{([^{}]*)\}\Z")


@dataclass(frozen=True)
class Grader:
    """A built-in reward."""

    judge_final_answer: Callable[[FinalAnswer, Any], Verdict]
    check: Callable[[Any], object]  # raises BadGroundTruth; quick enough for every row
    form: str  # how a response gives the answer {}
    runs_code: bool = False  # it needs the sandbox, and its ground truth is tests and not an answer
    layout_share: float = 0.0  # of the score, for thinking and then boxing an answer, right or wrong

    def judge(self, text: str, ground_truth: Any) -> Verdict:
        """Judges the text of a whole response by its final answer."""
        return self.judge_final_answer(final_answer(text), ground_truth)


def _maths(find_answer: Callable[[FinalAnswer], str | None], final: FinalAnswer, ground_truth: Any) -> Verdict:
    from rlcore.rewards.built_in import maths  # only runs that need sympy wait for it

    return maths.judge(find_answer(final), ground_truth)


def _exact(final: FinalAnswer, ground_truth: Any) -> Verdict:
    """Compares text, apart from white space. The ground truth may itself hold tags or markup."""
    right = [" ".join(text.split()) for text in accepted_answers(ground_truth)]
    after_hashes = final.text.rpartition("####")[2]
    marked = answers.boxed_or_tagged(final) or after_hashes
    plain = _LATEX_TEXT.sub(r"\1", without_markdown(marked.rpartition("####")[2]))
    readings = [" ".join(text.split()) for text in (final.turn, final.text, marked, plain)]
    for reading in readings:
        if reading in right:
            return judged(True, reading)
    return judged(False, readings[-1]) if readings[-1] else NO_ANSWER


GRADERS = {
    "gsm8k": Grader(numeric.marked_number, numeric.right_numbers, "#### {}"),
    "last_number": Grader(numeric.last_number, numeric.right_numbers, "{}"),
    "math": Grader(partial(_maths, answers.boxed_or_tagged), maths_answers, "\\boxed{{{}}}"),
    "math_dapo": Grader(partial(_maths, answers.labelled_or_boxed), maths_answers, "Answer: {}"),
    "math_geo3k": Grader(partial(_maths, answers.boxed_or_tagged), maths_answers, "\\boxed{{{}}}", layout_share=0.1),
    "countdown": Grader(countdown.judge_final_answer, countdown.puzzle, "<answer>{}</answer>"),
    "exact": Grader(_exact, accepted_answers, "{}"),
    "code": Grader(code.judge_final_answer, read_cases, "```python\n{}\n```", runs_code=True),
}

BY_DATA_SOURCE = {
    "openai/gsm8k": "gsm8k",
    **dict.fromkeys(["lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"], "math"),
    **dict.fromkeys(["math_dapo", "math_dapo_reasoning", "math"], "math_dapo"),
    "gsm8k_boxed": "math",
    "hiyouga/geometry3k": "math_geo3k",
    "countdown": "countdown",
    **dict.fromkeys(["arithmetic", "shapes"], "last_number"),
    **dict.fromkeys(["codecontests", "apps", "codeforces", "taco"], "code"),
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
    return ["rlcore.rewards.built_in.maths"] if any(name.startswith("math") for name in graders) else []
