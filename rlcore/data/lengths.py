"""A cheap upper bound on a prompt's token count, since tokenising a million prompts takes minutes."""

import unicodedata

from rlcore.data.rows import Row
from rlcore.data.tokenize import ChatTokenizer

_TOKENS_AT_A_SEAM = 2  # where a message meets the template's own text
_MOST_WORDS = 200_000


class LengthBound:
    """Bounds a prompt's length by the template's tokens, plus its bytes or the tokens of its separate words."""

    def __init__(self, chat_tokenizer: ChatTokenizer, limit: int) -> None:
        self._chat_tokenizer = chat_tokenizer
        self._limit = limit
        self._template_tokens: dict[tuple[tuple[str, ...], str], int] = {}
        self._word_tokens = _WordTokens(chat_tokenizer)

    def __call__(self, row: Row) -> int:
        """Returns the bound, which is over the limit if only tokenising can tell. Raises if the template fails."""
        if isinstance(row.prompt, str):
            roles: tuple[str, ...] = ()
        elif sum(map(len, row.prompt)) > 2 * len(row.prompt) or row.images:  # tool calls and the like
            return self._limit + 1
        else:
            roles = tuple([message["role"] for message in row.prompt])
        kind = (roles, str(row.tools))
        if kind not in self._template_tokens:
            blank = row._replace(prompt=[{"role": role, "content": "x"} for role in roles] or "x")
            seam_tokens = _TOKENS_AT_A_SEAM * (len(roles) or 1)
            self._template_tokens[kind] = len(self._chat_tokenizer.encode([blank])[0]) + seam_tokens
        template = self._template_tokens[kind]
        text = " ".join(row.texts)
        if not text.isascii() and len(unicodedata.normalize("NFKC", text)) > len(text):
            return self._limit + 1  # a tokenizer may spell such a character out, in more tokens than it has bytes
        by_bytes = template + len(text.encode())
        if by_bytes <= self._limit:
            return by_bytes
        return template + sum(map(self._word_tokens.__getitem__, text.split(" ")))


class _WordTokens(dict[str, int]):
    """Caches the token count of each word with its leading space. A word unlikely to recur counts its bytes."""

    def __init__(self, chat_tokenizer: ChatTokenizer) -> None:
        self._tokenizer = chat_tokenizer.tokenizer

    def __missing__(self, word: str) -> int:
        tokens = len(word.encode()) + 1
        if len(self) < _MOST_WORDS:
            if len(word) < 24 and not any(map(str.isdigit, word)):
                tokens = len(self._tokenizer.encode(f" {word}", add_special_tokens=False))
            self[word] = tokens
        return tokens
