"""Rewards for a response's layout: a think block, then an answer block."""

from collections.abc import Callable

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def format_score(response: str) -> float:
    """1 if the response is one think block and then one answer block, with only white space around them."""
    text = response.strip()
    follows = text.partition("</think>")[2].lstrip().startswith("<answer>")
    return float(tag_score(text) == 1 and text.startswith("<think>") and follows and text.endswith("</answer>"))


def tag_score(response: str) -> float:
    """A quarter for each of the four tags that occurs exactly once."""
    return sum(response.count(tag) == 1 for tag in _TAGS) / len(_TAGS)


LAYOUT_PARTS: dict[str, Callable[[str], float]] = {"format": format_score, "tag": tag_score}
