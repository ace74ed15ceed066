"""Removes the Markdown and LaTeX that a model puts around an answer, and that does not change what it says."""

import re
import unicodedata

_HTML_OR_END_TOKEN = re.compile(r"</?(?:b|i|u|s|em|strong|code|p|br)>|<\|\w{1,30}\|>")
# A pair of marks around some text. In `2*3*4`, `z^* w^*` and `a_1 b_2` the marks are mathematics.
_EMPHASIS = re.compile(
    r"(?<![\w})\]^*])(\*{2,3}|_{1,2}|(?<![\d)] )\*)(?=[^\s*_])([^*\n]{1,200}?)(?<![\s^])\1(?![\w({\\])"
)
# One half of a pair whose other half was before a label, as in `**Answer: 5**.`
_LONE_EMPHASIS = re.compile(r"\A(?:\*{1,3}|__)|(?<![\^*])(?:\*{1,3}|__)(?=\.?\Z)")
_MATHS_DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[()\[\]])")
_FRACTION = re.compile(r"\\[dt]?frac ?(?:\{(\d+)\}|(\d)) ?(?:\{(\d+)\}|(\d))")
_VULGAR_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_GROUP_SEPARATOR = re.compile(r"\{,\}|,\\! ?|(?<=\d)\\,(?=\d{3})")
_LATEX_STYLE = re.compile(
    r"\\(?:boxed|fbox|text(?:bf|it|rm)?|math(?:bf|rm|it)|mbox|displaystyle|left|right|q?quad)(?![a-zA-Z]) ?\{?"
    r"|\^ ?\{?\\circ|\\[ ,;!]|~"
)


def without_markdown(text: str) -> str:
    """Removes bold, italic and code marks: `**5**.` becomes `5.`"""
    text = _HTML_OR_END_TOKEN.sub("", text).replace("`", "")
    text = _EMPHASIS.sub(r"\2", text).strip()
    return _LONE_EMPHASIS.sub("", text).strip()


def without_maths_delimiters(text: str) -> str:
    """Removes the `$`, `\\(` and `\\[` that start and end a formula. An escaped dollar sign stays."""
    return _MATHS_DELIMITER.sub("", text)


def with_plain_fractions(text: str) -> str:
    """Writes a character that stands for a fraction, such as one half, as `1/2`."""

    def spelled_out(found: re.Match[str]) -> str:
        return _apart_from_digits(found, unicodedata.normalize("NFKD", found[0]).replace("\u2044", "/"))

    return _VULGAR_FRACTION.sub(spelled_out, text)


def as_plain_text(text: str) -> str:
    """Writes text with numbers as it would be typed: `**$\\boxed{\\$1{,}250}$**` becomes `1,250`."""
    text = without_maths_delimiters(without_markdown(text))
    text = _GROUP_SEPARATOR.sub(",", text.replace("\\$", "").replace("\\%", "%"))
    text = _FRACTION.sub(
        lambda parts: _apart_from_digits(parts, f"{parts[1] or parts[2]}/{parts[3] or parts[4]}"), text
    )
    text = _LATEX_STYLE.sub(" ", with_plain_fractions(text))
    return re.sub(r"[{} \t\u00a0]+", " ", text).strip()


def _apart_from_digits(found: re.Match[str], fraction: str) -> str:
    """Puts a space before a fraction that follows a digit, so that the two are a mixed number."""
    follows_a_digit = found.string[found.start() - 1 : found.start()].isdigit()
    return f" {fraction}" if follows_a_digit else fraction
