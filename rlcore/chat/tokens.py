"""Converts between text and ids, and keeps a control token apart from text that only spells one.

A control token, such as `<|im_end|>`, gives a conversation its structure. Where a message spells one, `escape` puts a
mark after its first character. The mark passes through the chat template, and `encode` tokenises the two sides of it
separately. So the model reads the same characters as ordinary tokens.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from rlcore.data.tokenize import ChatTokenizer

_MARK = "\udbfd"  # a lone surrogate, which no valid text holds
_QUOTED_MARK = re.compile(r"(?<=[<\[])\\udbfd")  # as `repr` and ASCII-only JSON write it
_SURROGATE = re.compile("[\ud800-\udfff]")
_PLAIN_TAG = re.compile(r"</?\w+>")
_MODELS_TAG = re.compile(r"(?<![a-z])(?:think|thinking|answer|tools?)(?![a-z])", re.IGNORECASE)
_LOOKS_LIKE_A_TOKEN = r"<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for the longest of `texts` at a position. With no texts it never matches."""
    longest_first = sorted(texts, key=lambda text: (-len(text), text))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def valid_text(text: str) -> str:
    """Replaces halves of characters, which JSON can express and no tokenizer accepts."""
    return _SURROGATE.sub("\ufffd", text)


class Tokens:
    """A tokenizer's control tokens. Text that goes to `encode` or comes from `decode` is escaped."""

    def __init__(self, chat_tokenizer: ChatTokenizer) -> None:
        self._chat_tokenizer = chat_tokenizer
        template = chat_tokenizer.template + chat_tokenizer.template_for([{}])  # without tools, and with any
        added = chat_tokenizer.tokenizer.added_tokens_decoder
        self.ids = {token.content: int(token_id) for token_id, token in added.items() if len(token.content.strip()) > 1}
        special = {token.content for token in added.values() if token.special} & self.ids.keys()
        in_template = {name for name in self.ids if name in template}
        # DeepSeek's role tokens are not marked as special. Nor is `<think>`, which a prompt may ask the model to use.
        self.control = special | {name for name in in_template if not _PLAIN_TAG.fullmatch(name)}
        hidden = {name for name in self.control if not _MODELS_TAG.search(name)}
        self.hidden = {self.ids[name]: name for name in hidden}  # those that a reply's content does not show
        self._hidden = any_of(hidden)
        self._control = any_of(self.control)
        self._escaped_by_role = {"assistant": self._hidden, "tool": any_of(special | in_template)}
        self._added = any_of(self.ids)
        self._longest = max(map(len, self.ids), default=0)
        # The tokenizer splits text at these before it does anything else, so the parts can be tokenised alone.
        splitting = [token for token in added.values() if not (token.lstrip or token.single_word or token.normalized)]
        self._splitting = self.control & {token.content for token in splitting}
        self.marker = re.compile(f"{self._control.pattern}|{_LOOKS_LIKE_A_TOKEN}")  # finds them in a template's output
        self._newline_ids = chat_tokenizer.encode_texts(["\n"])[0]

    def escape(self, text: str, role: str) -> str:
        """An assistant keeps its think and tool tags. A tool's result keeps no token that the template uses."""
        pattern = self._escaped_by_role.get(role, self._control)
        text = valid_text(text)
        count = 1
        while count:  # tokens may overlap
            text, count = pattern.subn(lambda match: match[0][0] + _MARK + match[0][1:], text)
        return text

    def restore_marks(self, rendered: str) -> str:
        """Undoes a template's quoting of the marks."""
        return _QUOTED_MARK.sub(_MARK, rendered)

    def visible(self, text: str) -> str:
        """Escaped text as an agent gets it, without hidden tokens and marks."""
        return valid_text(self._hidden.sub("", text).replace(_MARK, ""))

    def splits_a_token(self, text: str, position: int) -> bool:
        nearby = self._added.finditer(text, max(position - self._longest, 0), position + self._longest)
        return any(match.start() < position < match.end() for match in nearby)

    def decode(self, ids: Sequence[int]) -> str:
        parts: list[str] = []
        for is_hidden, run in groupby(ids, self.hidden.__contains__):
            if is_hidden:
                parts.extend(self.hidden[token_id] for token_id in run)
            else:
                text = self._chat_tokenizer.decode(list(run), skip_special_tokens=False)
                parts.append(self.escape(text, "assistant"))
        return "".join(parts)

    def encode(self, text: str, known: dict[str, list[int]], after: str | None = None) -> list[int]:
        """Tokenises `text` in parts that start at control tokens, and keeps each part's ids in `known`.

        `after` is None at the start of a prompt. Otherwise it is the control token that `text` follows, or "".
        """
        if after and after in self.ids:
            return self.encode(after + text, known)[1:]
        starts = [match.start() for match in self._added.finditer(text) if match[0] in self._splitting]
        parts = [text[start:end] for start, end in pairwise([0, *starts, len(text)])]
        if after is not None:
            parts[0] = _MARK + parts[0]
        ids: list[int] = []
        for part in parts:
            if part not in known:
                first, *others = part.split(_MARK)
                known[part] = self._encode_plain(first) + [i for other in others for i in self._encode_mid_text(other)]
            ids += known[part]
        return ids

    def _encode_plain(self, text: str) -> list[int]:
        return self._chat_tokenizer.encode_texts([text])[0] if text else []

    def _encode_mid_text(self, text: str) -> list[int]:
        """SentencePiece puts a space before a text. It goes to a newline in front, which is then removed."""
        count = len(self._newline_ids)
        if count > 1:
            ids = self._encode_plain("\n" + text)
            if ids[:count] == self._newline_ids:
                return ids[count:]
        return self._encode_plain(text)
