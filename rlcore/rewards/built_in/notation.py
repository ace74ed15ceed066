"""Rewrites the notation that math-verify misreads into LaTeX that it reads as the writer meant it."""

import re

from rlcore.rewards.built_in.answers import has_balanced_braces
from rlcore.rewards.built_in.markup import (
    as_plain_text,
    with_plain_fractions,
    without_markdown,
    without_maths_delimiters,
)
from rlcore.rewards.built_in.units import is_unit

_SPACE = r"(?:\s|\\[ ,;]|~|\\text\{ \})"
_SUPERSCRIPTS = str.maketrans("\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079\u207b", "0123456789-")
_SUBSCRIPTS = str.maketrans("\u2080\u2081\u2082\u2083\u2084\u2085\u2086\u2087\u2088\u2089", "0123456789")
_SUPERSCRIPT = re.compile(f"[{''.join(map(chr, _SUPERSCRIPTS))}]+")
_SUBSCRIPT = re.compile(f"[{''.join(map(chr, _SUBSCRIPTS))}]+")
# math-verify's own rule for units also takes the `t` from `4t`. Here a unit is text, or words after a number.
_UNIT = re.compile(
    rf"(?<=[\d}}i])(?:{_SPACE}*+\\(?:text|mbox|mathrm)(?!\{{[ei]\}}) ?\{{[^{{}}\d]*\}}(?:\^\{{?\d\}}?)?$"
    r"|(?<=\d) (?:[A-Za-z][a-z]{2,}|[cmk]m|kg|ft|in|USD)(?:[ /-][A-Za-z]+)*+(?:\^\{?\d\}?)?$)"
)
_QUANTITY_AS_TEXT = re.compile(r"\\text(?:bf)?\{ ?(-?\d[\d,.]*) ([A-Za-z ]+)\}")
_SPACED_NUMBER = re.compile(rf"-?\d+(?:{_SPACE}+\d+)+(?:\.\d+)?")
_WORD = re.compile(r"[A-Za-z]{4,}")
_REPEATING_DECIMAL = re.compile(r"(?<![\d.])(\d{0,20})\.(\d{0,20})\\(?:overline|bar) ?(?:\{(\d{1,50})\}|(\d))")
_ROOT_OF_BRACKETS = re.compile(r"(\\sqrt(?:\[\d+\])?) ?(?:\\left)?\(")
_RATIONAL_IN_BRACKETS = r"(?:\\left)?\( ?(?:\d+(?:/\d+)?|\\[dt]?frac(?:\{\d+\}|\d){2}) ?(?:\\right)?\)"
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:boxed|fbox)(?![a-zA-Z])|[\u20ac\u00a3\u00a5]", ""),  # it would read an inner box and nothing else
        (r"\A([-+]?\d+(?:\.\d+)?)[eE]\+?(-?\d+)\Z", r"\1 \\times 10^{\2}"),
        (r"(?<=[\w)}]) ?\*\* ?(?=[-\w(])", "^"),
        (r"\^(-\d+(?:\.\d+)?)", r"^{\1}"),
        (r"(?<![A-Za-z\\{])pi(?![A-Za-z])", r"\\pi "),
        ("\u221a", r"\\sqrt "),
        (r"\\sqrt *(\d+(?:\.\d+)?)", r"\\sqrt{\1}"),
        (r"\\sqrt +", r"\\sqrt "),
        # It takes a whole number with any rational after it for a mixed number: `5 1/2` as (5 + 1)/2, `2(3)` as 5.
        (rf"(?<![\w./^])(\d++){_SPACE}++(\d++) ?/ ?(\d++)(?![.^])", r"\1\\frac{\2}{\3}"),
        (rf"((?<![\w.^])\d++|\)) ?(?={_RATIONAL_IN_BRACKETS})", r"\1 \\cdot "),
        (r"(?<=\d) ?\\q?quad ?(?=\d)", ", "),
        (r"\\[hv]?phantom\{[^{}]*\}", ""),
    )
]
_BASE_NAMES = "two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen"
_BASES = {name: str(base) for base, name in enumerate(_BASE_NAMES.split(), start=2)}
_BASE = re.compile(r"(?<![\w\\])\d[\dA-F.]*+[)}]? ?_ ?[{(]{0,2}(?:\\(?:text|mathrm|rm) ?\{? ?)?(\d+|[a-z]+)")
_TIME_OF_DAY = re.compile(r"\A(\d{1,2})(?::(\d\d))? ?([ap])\.? ?m\.?\Z", re.IGNORECASE)


def as_standard_latex(answer: str) -> str | None:
    """Rewrites an answer for math-verify, without its markup and unit. None if it is not one value as it stands."""
    text = " ".join(without_maths_delimiters(without_markdown(answer)).split())
    if not has_balanced_braces(text):  # the parser would stop at a stray `}` and ignore the rest
        return None
    text = text if text.endswith("\\right.") else text.removesuffix(".")
    text = _with_latex_scripts(with_plain_fractions(text)).strip()
    if quantity := _QUANTITY_AS_TEXT.fullmatch(text):
        text = f"{quantity[1]} \\text{{ {quantity[2]}}}"
    text = _REPEATING_DECIMAL.sub(_as_fraction, text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = _with_braced_roots(text).strip()
    if unit := _UNIT.search(text):
        if not is_unit(f" {as_plain_text(unit[0])}"):
            return None
        text = text[: unit.start()]
    if _SPACED_NUMBER.fullmatch(text):  # the parser would add its groups up
        return re.sub(_SPACE, "", text)
    if _WORD.fullmatch(text):  # as a product of its letters, it would equal its anagrams
        return f"\\text{{{text}}}"
    return text


def ignored_details(answer: str) -> list[str]:
    """What math-verify drops from an answer although it matters: the bases of its numbers, or its time of day."""
    if time := _TIME_OF_DAY.match(as_plain_text(answer)):
        return [f"{int(time[1])}:{time[2] or '00'} {time[3].lower()}.m."]
    bases = {_BASES.get(base, base) for base in _BASE.findall(_with_latex_scripts(answer))}
    return [f"base {base}" for base in sorted(bases)]


def _with_latex_scripts(text: str) -> str:
    """Writes Unicode's raised and lowered digits as LaTeX exponents and subscripts."""
    text = _SUPERSCRIPT.sub(lambda digits: f"^{{{digits[0].translate(_SUPERSCRIPTS)}}}", text)
    return _SUBSCRIPT.sub(lambda digits: f"_{{{digits[0].translate(_SUBSCRIPTS)}}}", text)


def _as_fraction(decimal: re.Match[str]) -> str:
    """Writes a repeating decimal such as `0.1\\overline{6}` as a fraction."""
    whole = decimal[1]
    fixed = decimal[2]
    repeating = decimal[3] or decimal[4]
    numerator = int(whole + fixed + repeating) - int(whole + fixed or "0")
    return f"\\frac{{{numerator}}}{{{'9' * len(repeating)}{'0' * len(fixed)}}}"


def _with_braced_roots(text: str) -> str:
    """Writes `\\sqrt(2)` as `\\sqrt{2}`."""
    while root := _ROOT_OF_BRACKETS.search(text):
        depth = 1
        for end in range(root.end(), len(text)):
            depth += {"(": 1, ")": -1}.get(text[end], 0)
            if not depth:
                break
        else:
            return text
        inside = text[root.end() : end].removesuffix("\\right")
        text = f"{text[: root.start()]}{root[1]}{{{inside}}}{text[end + 1 :]}"
    return text
