"""Rewards for a response's layout: a think block, and then an answer block or a box."""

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


def thinks_then_boxes(response: str) -> bool:
    """Whether the response opens with a think block, and has a box somewhere after that."""
    after_thinking = response.partition(END_THINK)[2]
    return response.startswith(THINK) and "}" in after_thinking.partition("\\boxed{")[2]


LAYOUT_PARTS: dict[str, Callable[[str], float]] = {"format": format_score, "tag": tag_score}
