"""Tells a unit or noun after a number, as in `18 dollars`, from words that change or withdraw it."""

import re

_SCALE = r"(?:hundred|thousand|[mb]illion|trillion|dozen|lakh|crore)(?:s|ths?)?|bn|mn|mil"
_PARTS = r"thirds|fourths|fifths|sixths|sevenths|eighths|ninths|tenths"
_FUNCTION_OR_CONSTANT = r"pi|sqrt|root of|sin|cos|tan|log|ln|exp|alpha|beta|gamma|theta"
_POWERS = r"squared|cubed|factorial|to the power"
_NUMBER_WORD = (
    r"one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]{3,5}teen"
    r"|(?:twen|thir|for|fif|six|seven|eigh|nine)ty|half|quarter|third"
)
# These change the value only directly after the number. In `cm squared` and `per dozen` they are part of a unit.
_CHANGES_THE_VALUE = re.compile(
    rf"(?: ?k|[KMB])\b| [MB]\b(?![/^])|[ (\\-]*+(?i:{_SCALE}|{_PARTS}|{_FUNCTION_OR_CONSTANT}|{_POWERS})\b| ?\u03c0"
)
_ADDS_A_NUMBER = re.compile(
    rf"\b(?:plus|minus|divided|multiplied|(?:and|to|times|point|over|not) (?:an? )?(?:{_NUMBER_WORD}))\b", re.IGNORECASE
)
_WITHDRAWS_THE_NUMBER = re.compile(
    r"\b(?:or|maybe|perhaps|possibly|unless|(?:is|was|be) (?:not|wrong|incorrect|false)|isn.t)\b"
    r"|\((?:wrong|incorrect)\)",
    re.IGNORECASE,
)
_POWER_OF_A_UNIT = re.compile(r"(?<=[A-Za-z])(?: ?\^ ?-?\d(?!\d)|[\u00b2\u00b3])")
_MATHEMATICS = re.compile(r"[\d+*=<>^_?\\\u00b1\u00b2\u00b3\u00d7\u00f7\u2212\u221a\u2248]|-(?! ?[^\W\d])")


def changes_the_value(following_text: str) -> bool:
    """Whether the text directly after a number makes it another number, as ` million` and `k` do."""
    return bool(_CHANGES_THE_VALUE.match(following_text))


def without_powers_of_units(text: str) -> str:
    """Writes `cm^2` as `cm`, so that the 2 is not taken for a number."""
    return _POWER_OF_A_UNIT.sub("", text)


def is_unit(following_text: str) -> bool:
    """Whether all the plain text after a number leaves it as the answer: nothing, punctuation, a unit or a noun."""
    return not (
        changes_the_value(following_text)
        or _MATHEMATICS.search(without_powers_of_units(following_text))
        or _ADDS_A_NUMBER.search(following_text)
        or _WITHDRAWS_THE_NUMBER.search(following_text)
    )
