"""Finds a box or an `Answer:` line in the final part of a response.

Each search takes time in proportion to the text, whatever a model writes.
"""

import re
from typing import NamedTuple

from rlcore.rewards.built_in.final_answer import FinalAnswer
from rlcore.rewards.built_in.markup import as_plain_text, without_markdown
from rlcore.rewards.built_in.units import is_unit

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# What stands between two boxes that are one answer: `or`, `and` or a comma, among spaces and delimiters.
_FILLER = r"(?:[\s$*(){}]|\\[()\[\],; ]|\\text|\\q?quad)*+"
_BOX_JOINER = re.compile(rf"{_FILLER}(?:,|(?:,{_FILLER})?(?:and|or(?: maybe| perhaps| possibly)?)){_FILLER}")
_ANSWER_LABEL = re.compile(
    r"(?P<not_final>\b(?:previous|earlier|old|initial|tentative|possible|example|sample|alternative)[*_ ]{1,5})?"
    r"(?<![a-z])answer[*_\s]{0,4}[:\uff1a]",
    re.IGNORECASE,
)
_LEADING_LABEL = re.compile(r"\A(?:the )?(?:final |correct )?answer(?: is\b:?|:)\s*", re.IGNORECASE)
_PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,20},? [A-Za-z]{2}")  # two words, outside LaTeX's commands
_LEADING_DIGITS = re.compile(r"-?\d[\d,./]*+")


class _Box(NamedTuple):
    start: int
    end: int
    inside: str


def last_boxed(text: str) -> str | None:
    """What the last `\\boxed{...}` anywhere in the text holds. None if there is none, or it is never closed."""
    boxes = _boxes(text)
    return boxes[-1].inside if boxes else None


def boxed_or_tagged(final: FinalAnswer) -> str | None:
    """The boxed answer, or else all of an answer block."""
    return _boxed_answer(final.text) or (unlabelled(final.text) if final.is_answer_block else None)


def labelled_or_boxed(final: FinalAnswer) -> str | None:
    """What follows the last `Answer:` on its line. A box counts if it comes later, or if that line is prose."""
    labels = [label for label in _ANSWER_LABEL.finditer(final.text) if not label["not_final"]]
    if not labels:
        return boxed_or_tagged(final)
    rest = final.text[labels[-1].end() :]
    lines = (without_markdown(line) for line in rest.split("\n"))
    line = next((line for line in lines if line not in ("", "$$", "\\[")), "").removesuffix(".")
    if not line or _is_prose(line):
        return _boxed_answer(final.text) or line or None
    return _boxed_answer(rest) or line


def unlabelled(text: str) -> str:
    """The text of an answer block without Markdown, and without an opening such as `The answer is`."""
    return _LEADING_LABEL.sub("", without_markdown(text))


def closing_braces(text: str) -> dict[int, int]:
    """Maps the position of each `{` that is closed to the position of its `}`. Escaped braces do not count."""
    closing = {}
    still_open = []
    for brace in _BRACE.finditer(text):
        if brace[0] == "{":
            still_open.append(brace.start())
        elif brace[0] == "}" and still_open:
            closing[still_open.pop()] = brace.start()
    return closing


def has_balanced_braces(text: str) -> bool:
    """Whether every brace that is not escaped has a partner."""
    braces = sum(brace in "{}" for brace in _BRACE.findall(text))
    return braces == 2 * len(closing_braces(text))


def _is_prose(line: str) -> bool:
    """Whether the line is a sentence. A number with a unit of several words is not one."""
    text = as_plain_text(line)
    digits = _LEADING_DIGITS.match(text)
    is_quantity = digits is not None and is_unit(text[digits.end() :])
    return bool(_PROSE.search(line)) and not is_quantity


def _boxed_answer(text: str) -> str | None:
    """What the last box holds. A list such as `\\boxed{4} or \\boxed{5}` is one answer with several values."""
    boxes = _boxes(text)
    if not boxes:
        return None
    listed = [boxes.pop()]
    while boxes and _BOX_JOINER.fullmatch(text, boxes[-1].end, listed[-1].start):
        listed.append(boxes.pop())
    return " \\text{ or } ".join(dict.fromkeys(box.inside for box in reversed(listed)))


def _boxes(text: str) -> list[_Box]:
    """The closed boxes that are inside no other. It is empty if the last box is never closed."""
    commands = list(_BOX.finditer(text))
    if not commands:
        return []
    closing = closing_braces(text)
    boxes: list[_Box] = []
    for command in commands:
        start = command.end()
        if boxes and start < boxes[-1].end:
            continue
        if start in closing:
            boxes.append(_Box(command.start(), closing[start] + 1, text[start + 1 : closing[start]].strip()))
        elif command is commands[-1]:
            inside, closed, _ = text[start:].partition("$")  # as in `$\boxed 2$`
            if inside.startswith("{") or not closed or len(inside.split()) != 1:
                return []
            boxes.append(_Box(command.start(), start + len(inside), inside.strip()))
    return boxes
