"""Numbers and lists in a sentence."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def excerpt(text: str, most: int) -> str:
    """Keeps both ends, since an answer is at the last."""
    return text if len(text) <= most else f"{text[: most * 3 // 5]} ... {text[-most * 2 // 5 :]}"


def shorten(text: str, most: int = 200) -> str:
    """To one line."""
    return excerpt(" ".join(text.split()), most)
