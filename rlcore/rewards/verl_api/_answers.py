"""What the stand-ins for verl's graders share: judging that never raises, and the spelling of answers."""

import re
from typing import Any

from rlcore.rewards import last_boxed
from rlcore.rewards.built_in.graders import GRADERS
from rlcore.rewards.built_in.verdict import BadGroundTruth, Verdict

# The first alternative keeps a matrix's row break whole.
_DECORATION = re.compile(r"(\\\\)|\\(?:left|right)(?![a-zA-Z])|\\[!,; ]|\\?\$|\^\s*\\circ|\^\{\\circ\}|\s")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|mbox|mathrm|boxed)\s*\{((?:[^{}]|\{[^{}]*\})*)\}")
_UNIT = re.compile(r"(?<=[\d}])(?:\s*\\(?:text|mbox)\{ [^{}\d]*\}(?:\^\d)?| (?!pi\b)[a-z]{2,}(?: [a-z]+)?)$")
_WORD_THAT_CHANGES_A_VALUE = re.compile(r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|squared|cubed|or)\b")
_SHORT_FRACTION = re.compile(r"\\frac(\w|\{[^{}]*\})(\w|\{[^{}]*\})")
_SHORT_ROOT = re.compile(r"\\sqrt(\w)")
_GROUPED_DIGITS = re.compile(r"-?\d{1,3}(?:,\d{3})+")


def judge_response(grader: str, response: str, ground_truth: Any) -> Verdict:
    """A built-in reward's verdict. As in verl, an undecidable answer is wrong, and an odd ground truth is text."""
    try:
        return GRADERS[grader].judge(response, ground_truth)
    except TimeoutError:
        return Verdict("unparsable")
    except BadGroundTruth:
        if last_boxed(response) == str(ground_truth).strip():
            return Verdict("correct", str(ground_truth))
        verdict = judge_response(grader, response, "0")
        return Verdict("wrong", verdict.answer) if verdict.outcome == "correct" else verdict


def same_answer(answer: Any, ground_truth: Any) -> bool:
    """Whether an answer that has been taken from its response has the value of the ground truth."""
    from rlcore.rewards.built_in import maths  # only rewards that need sympy wait for it

    if answer is None:
        return False
    if answer == ground_truth:
        return True
    try:
        return maths.judge(str(answer), ground_truth).outcome == "correct"
    except (TimeoutError, BadGroundTruth):
        return False


def without_unit(answer: str) -> str:
    """`5` for `5 dollars` and for `5\\text{ cm}`."""
    answer = answer.strip()
    unit = _UNIT.search(answer)
    if unit is None or _WORD_THAT_CHANGES_A_VALUE.search(unit[0]):
        return answer
    return answer[: unit.start()]


def without_text_commands(answer: str) -> str:
    """`east` for `\\text{east}`."""
    return _TEXT_COMMAND.sub(r"\1", answer)


def standard_latex(answer: str) -> str:
    """One spelling for LaTeX that differs in spacing, delimiters, degree signs, digit groups or optional braces."""
    text = _DECORATION.sub(r"\1", answer)
    text = text.replace("\\dfrac", "\\frac").replace("\\tfrac", "\\frac").replace("{,}", ",")
    text = _SHORT_ROOT.sub(r"\\sqrt{\1}", text)
    text = _SHORT_FRACTION.sub(lambda match: f"\\frac{{{match[1].strip('{}')}}}{{{match[2].strip('{}')}}}", text)
    return text.replace(",", "") if _GROUPED_DIGITS.fullmatch(text) else text
