"""Shows cheaply that a prompt is within the limit, since tokenising a million takes minutes."""

import unicodedata

from rlcore.data.rows import Row
from rlcore.data.tokenize import ChatTokenizer

_TOKENS_AT_A_SEAM = 2  # where a message meets the template's own text
_MOST_WORDS = 200_000


class LengthBound:
    """A prompt has no more tokens than its template's, plus its bytes or its words' tokens taken one by one."""

    def __init__(self, chat_tokenizer: ChatTokenizer, limit: int) -> None:
        self._chat_tokenizer, self._limit = chat_tokenizer, limit
        self._template_tokens: dict[tuple[str, ...], int] = {}
        self._word_tokens = _WordTokens(chat_tokenizer)

    def __call__(self, row: Row) -> int:
        """Over the limit if only tokenising can tell. Raises if the chat template refuses the row's roles."""
        if isinstance(row.prompt, str):
            roles: tuple[str, ...] = ()
        elif sum(map(len, row.prompt)) > 2 * len(row.prompt):  # tool calls and the like
            return self._limit + 1
        else:
            roles = tuple([message["role"] for message in row.prompt])
        if roles not in self._template_tokens:
            blank = row._replace(prompt=[{"role": role, "content": "x"} for role in roles] or "x")
            self._template_tokens[roles] = len(self._chat_tokenizer.encode([blank])[0]) + _TOKENS_AT_A_SEAM * (
                len(roles) or 1
            )
        template, text = self._template_tokens[roles], " ".join(row.texts)
        if not text.isascii() and len(unicodedata.normalize("NFKC", text)) > len(text):
            return self._limit + 1  # a tokenizer may spell such a character out, in more tokens than it has bytes
        if (by_bytes := template + len(text.encode())) <= self._limit:
            return by_bytes
        return template + sum(map(self._word_tokens.__getitem__, text.split(" ")))


class _WordTokens(dict[str, int]):
    """Tokens of a word with the space before it. A word that is unlikely to come again counts its bytes."""

    def __init__(self, chat_tokenizer: ChatTokenizer) -> None:
        self._tokenizer = chat_tokenizer.tokenizer

    def __missing__(self, word: str) -> int:
        tokens = len(word.encode()) + 1
        if len(self) < _MOST_WORDS:
            if len(word) < 24 and not any(map(str.isdigit, word)):
                tokens = len(self._tokenizer.encode(f" {word}", add_special_tokens=False))
            self[word] = tokens
        return tokens
