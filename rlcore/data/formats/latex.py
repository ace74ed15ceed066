"""Finds LaTeX that was typed into a quoted string with single backslashes.

JSON and Python read the `\\f` of `\\frac` as a form feed and the `\\t` of `\\times` as a tab, and report nothing.
"""

import re

_COMMAND_END = r"(?![a-zA-Z])"
# Read as an escape, these would leave the rest of a word that nobody writes, such as a tab and "imes".
_CLEAR_NAMES = (
    "b[a-z]+|frac|fbox|flat|forall|right[a-z]*|rho|rm|rangle|rbrace|rceil|rfloor|rvert|"
    "times|theta|tfrac|tbinom|tilde|triangle[a-z]*|therefore|tau|tanh|text(?:bf|it|rm|tt|style)|"
    "nabla|neq|notin|not|newline|nleq|ngeq|nsubseteq"
)
_CLEAR_COMMAND = re.compile(
    rf"\\(?:{_CLEAR_NAMES}){_COMMAND_END}|\\(?:text|tag)\{{|\\(?<=[ $]\\)(?:to|tan){_COMMAND_END}"
)
# These may well be a line end or a tab before a short word, as in "d) 4\ne) 5".
_UNCLEAR_NAMES = "[fr][a-z]+|n[ei](?![).])|nu|neg|nmid|nexists|to|top|tan|text|tt"
_UNCLEAR_COMMAND = re.compile(rf"\\(?:{_UNCLEAR_NAMES}){_COMMAND_END}")
_BACKSLASH = re.compile(r"\\.", re.DOTALL)
_ESCAPE = re.compile(r"""\\(?:[\\/'"bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})""")
# Python keeps the backslash of `\sqrt`, which is no escape. It does not keep those of `\alpha`, `\vec` or `\1`.
_PYTHON_ONLY_ESCAPE = re.compile(r"\\[avxuUN0-7\n]")
_ESCAPE_OR_LATEX = re.compile(r"\\(?:\\|[bfnrt][a-z])")

ADVICE = r"Write each backslash twice, as in \\frac. For the control character itself, write its code, as in \u0009."


def misread_in_cell(text: str) -> str | None:
    """Returns the text from the first backslash that reading `text` as JSON or Python would likely misread."""
    if "\\" not in text:
        return None
    starts = [match.start() for match in _BACKSLASH.finditer(text)]
    # One backslash that is no escape, or nothing but possible commands, shows that the writer did not double them.
    undoubled = not all(_ESCAPE.match(text, start) for start in starts)
    undoubled = undoubled or all(_UNCLEAR_COMMAND.match(text, start) for start in starts)
    for start in starts:
        if _ESCAPE.match(text, start):
            misread = _CLEAR_COMMAND.match(text, start) or (undoubled and _ESCAPE_OR_LATEX.match(text, start))
        else:
            misread = _PYTHON_ONLY_ESCAPE.match(text, start)
        if misread:
            return _excerpt(text, start)
    return None


def misread_in_json(text: str) -> str | None:
    """As `misread_in_cell`, for valid JSON. Text with a doubled backslash was written by a program, and is trusted."""
    command = None if "\\\\" in text else _CLEAR_COMMAND.search(text)
    return _excerpt(text, command.start()) if command else None


def _excerpt(text: str, start: int) -> str:
    return re.split(r"""[\s"']""", text[start : start + 20])[0]
