"""Rewards for a response's layout: a think block, then an answer block."""

from collections.abc import Callable

from rlcore.chat.tags import ANSWER, END_ANSWER, END_THINK, THINK

_TAGS = (THINK, END_THINK, ANSWER, END_ANSWER)


def format_score(response: str) -> float:
    """1 if the response is one think block and then one answer block, with only white space around them."""
    text = response.strip()
    follows = text.partition(END_THINK)[2].lstrip().startswith(ANSWER)
    return float(tag_score(text) == 1 and text.startswith(THINK) and follows and text.endswith(END_ANSWER))


def tag_score(response: str) -> float:
    """A quarter for each of the four tags that occurs exactly once."""
    return sum(response.count(tag) == 1 for tag in _TAGS) / len(_TAGS)


LAYOUT_PARTS: dict[str, Callable[[str], float]] = {"format": format_score, "tag": tag_score}
