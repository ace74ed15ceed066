"""Separates the last assistant turn of a response from its thinking, from tool output and from earlier turns."""

import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

from rlcore.chat.tags import ANSWER, ANY_TAG, CLOSING_TAGS, THINKING, TOOL_CALLS, TOOL_OUTPUTS

# Once special tokens are stripped, the header of a turn is its role on a line of its own.
_ROLE_LINE = re.compile(r"^(?:<\|im_start\|>)?(assistant|user|tool)$", re.MULTILINE)
_VISIBLE_CHARACTER = re.compile(r"\S")


class Turn(NamedTuple):
    """The last assistant turn of a response, without its thinking."""

    with_tool_calls: str
    without_tool_calls: str
    ends_in_thinking: bool


class _Piece(NamedTuple):
    kind: Literal["text", "thinking_start", "thinking_end", "answer_start", "tool_call", "new_turn"]
    text: str = ""


def last_turn(text: str, starts_in_thinking: bool) -> Turn:
    """Reads a response from start to end, and keeps what its last assistant turn says outside the thinking."""
    pieces = list(_split(text))
    last_thinking_end = max((place for place, piece in enumerate(pieces) if piece.kind == "thinking_end"), default=-1)
    is_thinking = starts_in_thinking
    kept: list[_Piece] = []
    for place, piece in enumerate(pieces):
        if piece.kind == "new_turn":
            kept.clear()
        elif piece.kind == "thinking_start":
            is_thinking = True
        elif piece.kind == "thinking_end" and is_thinking:
            is_thinking = False
            kept.append(_Piece("text", "\n"))
        elif piece.kind == "thinking_end":  # the opening tag was in the prompt, so all up to here was thinking
            kept.clear()
        elif piece.kind == "answer_start" and place > last_thinking_end:  # or else the thinking only mentions it
            is_thinking = False
            kept.append(piece)
        elif not is_thinking:
            kept.append(piece)
    return Turn(
        with_tool_calls="".join(piece.text for piece in kept),
        without_tool_calls="".join("\n" if piece.kind == "tool_call" else piece.text for piece in kept),
        ends_in_thinking=is_thinking,
    )


def _split(text: str) -> Iterator[_Piece]:
    """Splits a response into pieces, and leaves out the turns of other roles.

    A `user` or `tool` line is ordinary text unless an `assistant` line follows it.
    """
    turn_start = 0
    other_role_start = None
    for line in _ROLE_LINE.finditer(text):
        if line[1] != "assistant" and other_role_start is None:
            other_role_start = line.start()
        elif line[1] == "assistant" and other_role_start is not None:
            yield from _split_at_tags(text[turn_start:other_role_start])
            yield _Piece("new_turn")
            turn_start = line.end()
            other_role_start = None
    yield from _split_at_tags(text[turn_start:])


def _split_at_tags(text: str) -> Iterator[_Piece]:
    """Splits text into pieces, and leaves out tool output. Whatever follows tool output is a new turn."""
    tags = list(ANY_TAG.finditer(text))
    mentions = _mentions_in_thinking(tags)
    position = 0
    for tag in tags:
        if tag.start() < position or tag.start() in mentions:
            continue
        yield _Piece("text", text[position : tag.start()])
        position = tag.end()
        if tag[0] in TOOL_CALLS:
            position = _end_of_block(text, tag)
            yield _Piece("tool_call", text[tag.start() : position])
        elif tag[0] in TOOL_OUTPUTS:
            position = _end_of_block(text, tag)
            if _VISIBLE_CHARACTER.search(text, position):
                yield _Piece("new_turn")
        elif tag[0] in TOOL_OUTPUTS.values():  # it has no opening tag, so all up to here may be tool output
            yield _Piece("new_turn")
        elif tag[0] in THINKING:
            yield _Piece("thinking_start")
        elif tag[0] in THINKING.values():
            yield _Piece("thinking_end")
        else:
            yield _Piece("answer_start" if tag[0] == ANSWER else "text", tag[0])
    yield _Piece("text", text[position:])


def _end_of_block(text: str, opening_tag: re.Match[str]) -> int:
    """The position after the block's closing tag, or the end of the text if the block is never closed."""
    closing_tag = CLOSING_TAGS[opening_tag[0]]
    start = text.find(closing_tag, opening_tag.end())
    return len(text) if start < 0 else start + len(closing_tag)


def _mentions_in_thinking(tags: list[re.Match[str]]) -> set[int]:
    """The positions of tool tags that the thinking only talks about, as in `No <tool_call> is needed.</think>`.

    Such a tag has no closing tag of its own, and the thinking ends after it.
    """
    mentions = set()
    closed_later: set[str] = set()
    thinking_ends_later = False
    for tag in reversed(tags):
        if tag[0] in TOOL_CALLS or tag[0] in TOOL_OUTPUTS:
            if thinking_ends_later and CLOSING_TAGS[tag[0]] not in closed_later:
                mentions.add(tag.start())
            closed_later.discard(CLOSING_TAGS[tag[0]])
        else:
            closed_later.add(tag[0])
            thinking_ends_later |= tag[0] in THINKING.values()
    return mentions
