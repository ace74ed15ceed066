"""Decides which part of a response is its final answer. Every built-in reward reads that part and no other.

The time that this takes is in proportion to the length of the text, whatever a model writes.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from rlcore.chat.tags import ANSWER, END_ANSWER
from rlcore.rewards.built_in.turns import last_turn
from rlcore.types import Response

# An answer that the response itself calls wrong, up to the end of its sentence or the next answer. `The incorrect
# answer is \boxed{5}` stays, since some questions ask for a person's mistake.
_REJECTED_ANSWER = re.compile(
    r"\b(?:wrong|incorrect|false|invalid|mistaken|rejected|bad|not (?:the|an|my)(?: correct| right)?)"
    r"[*_ ]{1,5}(?:final )?answer[*_ ]{0,4}(?::|is\b(?!.{0,10}\\boxed):?|would be\b:?)[*_\s]*+"
    r"(?:(?![.,;] |answer|####).)*+",
    re.IGNORECASE,
)
# In `the chance of a wrong answer is 1/4`, a wrong answer is what the question is about.
_IS_ITS_SUBJECT = re.compile(
    r"\b(?:of|for|per|each|every|getting|giving|choosing|picking)(?: an?| the)? \Z", re.IGNORECASE
)
_OR = re.compile(r"\W*+or(?: maybe| perhaps| possibly)?\W*+", re.IGNORECASE)

_RESPONSES: ContextVar[tuple[Response, ...]] = ContextVar("responses_being_graded", default=())


@dataclass(frozen=True)
class FinalAnswer:
    """The part of a response in which a reward looks for its own marker, such as a box or `####`.

    For `<think>7?</think>So <answer>5</answer>`, `text` is `5`, `is_answer_block` is true, and `turn` is
    `So <answer>5</answer>`. The strings are empty if the response has no final answer.
    """

    text: str = ""
    is_answer_block: bool = False  # the text was between answer tags, so it needs no other marker
    turn: str = ""  # all of the last assistant turn that is not thinking
    verbatim: str = ""  # `text` with its indentation, and with the answers that it calls wrong, which code may print


@contextmanager
def grading(*responses: Response) -> Iterator[None]:
    """Names the responses that are being graded, for rewards that are then called with only their text.

    The text does not show whether the prompt opened a thinking block, and the `Response` does.
    """
    token = _RESPONSES.set(responses)
    try:
        yield
    finally:
        _RESPONSES.reset(token)


def final_answer(text: str) -> FinalAnswer:
    """Finds the final answer in the text of a response.

    Only the last assistant turn counts, without its thinking and its tool calls. If that has answer blocks, only
    the last of them counts. A response whose thinking never ends has no final answer.
    """
    turn, spoken, ends_in_thinking = last_turn(text, _starts_in_thinking(text))
    if ends_in_thinking:
        return FinalAnswer()
    before, opened, after = spoken.rpartition(ANSWER)
    if not opened:
        return FinalAnswer(_without_rejected_answers(spoken), turn=turn, verbatim=spoken)
    inside, closed, _ = after.partition(END_ANSWER)
    earlier, closed_earlier, between = before.rpartition(END_ANSWER)
    if closed_earlier and _OR.fullmatch(between) and earlier.rpartition(ANSWER)[2].strip() != inside.strip():
        return FinalAnswer(turn=turn)  # it offers a choice of answers
    answer = _without_rejected_answers(inside).strip()
    return FinalAnswer(answer, is_answer_block=bool(closed), turn=turn, verbatim=inside)


def _without_rejected_answers(text: str) -> str:
    def replacement(match: re.Match[str]) -> str:
        is_subject = _IS_ITS_SUBJECT.search(text, max(match.start() - 20, 0), match.start())
        return match[0] if is_subject else ""

    return _REJECTED_ANSWER.sub(replacement, text)


def _starts_in_thinking(text: str) -> bool:
    """Whether `text` starts inside the thinking of a response that is being graded.

    A reward file may pass on the whole response, only its end, or a cleaned copy. It may also pass an answer that
    it extracted itself, which is then no longer thinking.
    """
    text = text.strip()
    for response in _RESPONSES.get():
        if text == response.text.strip():
            return response.starts_in_thinking
    for response in _RESPONSES.get():
        whole = response.text.strip()
        if whole.endswith(text):
            skipped = whole[: len(whole) - len(text)]
            return last_turn(skipped, response.starts_in_thinking).ends_in_thinking
        if _first_letters(text) == _first_letters(whole):
            return response.starts_in_thinking
    return False


def _first_letters(text: str) -> str:
    return re.sub(r"\W", "", text[:200]).lower()[:40]
