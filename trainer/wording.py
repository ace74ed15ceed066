"""Helpers that format counts, lists and long texts for messages."""

from collections.abc import Sequence


def count(number: int, noun: str) -> str:
    """Formats a number with its noun: "1 step", "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: Sequence[str], most: int = 6) -> str:
    """Joins names with commas. Beyond `most` names it ends with "and N more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def excerpt(text: str, most: int) -> str:
    """Shortens a text to about `most` characters by removing its middle, since the answer is usually at the end."""
    return text if len(text) <= most else f"{text[: most * 3 // 5]} ... {text[-most * 2 // 5 :]}"


def shorten(text: str, most: int = 200) -> str:
    """Collapses a text to one line of about `most` characters."""
    return excerpt(" ".join(text.split()), most)
