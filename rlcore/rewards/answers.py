"""Finds the answer in a response. Each search takes time in proportion to the text, whatever a model writes."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_ANSWER_LABEL = re.compile(r"answer[*\s]{0,4}:", re.IGNORECASE)
_PROSE = re.compile(r"(?<![\\\w{])[A-Za-z]{2,20},? [A-Za-z]{2}")  # two words, outside LaTeX's commands


def last_boxed(text: str) -> str | None:
    """What the last `\\boxed{...}` holds. None if there is none, or it is never closed."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    start, depth = boxes[-1].end(), 0
    if not text.startswith("{", start):  # as in `$\boxed 2$`
        inside, closed, _ = text[start:].partition("$")
        return inside.strip() if closed and len(inside.split()) == 1 else None
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start + 1 : brace.start()].strip()
    return None


def last_tagged(text: str) -> str | None:
    """What the last `<answer>...</answer>` holds."""
    _, opened, inside = text.rpartition("</answer>")[0].rpartition("<answer>")
    return inside.strip() if opened else None


def boxed_or_tagged(text: str) -> str | None:
    return last_boxed(text) or last_tagged(text)


def labelled_or_boxed(text: str) -> str | None:
    """What follows the last `Answer:` on its line, or a box or tags if they come after it or that line is prose."""
    if not (labels := list(_ANSWER_LABEL.finditer(text))):
        return boxed_or_tagged(text)
    rest = text[labels[-1].end() :]
    lines = (line.strip("* \t\r") for line in rest.split("\n"))
    line = next((line for line in lines if line not in ("", "$$", "\\[")), "").removesuffix(".")
    if not line or _PROSE.search(line):
        return boxed_or_tagged(text) or line or None
    return boxed_or_tagged(rest) or line
