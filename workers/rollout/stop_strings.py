"""Decides, for every engine, which token completes a stop string."""

from collections.abc import Callable, Iterable
from functools import cached_property, lru_cache

from rlcore.pretrained import open_tokenizer
from rlcore.settings.schema.roles import ModelSettings
from rlcore.types import SamplingParams

Decode = Callable[[tuple[int, ...]], str]
_CACHED_DECODES = 2**16  # nearly all are of one or two tokens, and the common ones repeat
_UNFINISHED_CHARACTER = "\ufffd"  # what a tokenizer decodes part of a character as
_CHARACTER_BYTES = 4  # the most in UTF-8


class StopMatcher:
    """Reads one response as it grows, up to the first token at which its text contains one of the strings.

    Each token is decoded together with the one before it, so the cost does not grow with the response.
    `tokenizers.DecodeStream` would not do: it holds back all of a token that ends inside a character.
    """

    def __init__(self, strings: tuple[str, ...], decode: Decode, vocabulary: frozenset[int]) -> None:
        self.length = 0  # the tokens that it has read
        self.matched = False
        self._strings = strings
        self._decode = decode
        self._vocabulary = vocabulary
        self._longest = max(map(len, strings))
        self._text = ""  # the end of the text before `_pending`
        self._context: tuple[int, ...] = ()  # the tokens before `_pending`, which decide whether it starts with a space
        self._pending: tuple[int, ...] = ()  # the tokens since the text last ended in a whole character

    def read(self, token_ids: Iterable[int]) -> bool:
        """Takes the response's next tokens, and returns `matched`. Those after a match are not read."""
        for token_id in token_ids:
            if self.matched:
                break
            self.length += 1
            if token_id in self._vocabulary:  # a padded output layer can also sample ids that have no text
                self.matched = self._completes_a_string(token_id)
        return self.matched

    def _completes_a_string(self, token_id: int) -> bool:
        self._pending += (token_id,)
        already_read = len(self._decode(self._context))
        text = self._text + self._decode(self._context + self._pending)[already_read:]
        if not text.endswith(_UNFINISHED_CHARACTER):
            self._text = text[-self._longest :]
            self._context = self._pending
            self._pending = ()
        elif len(self._pending) > _CHARACTER_BYTES * self._longest:  # no string can reach back to the first of them
            self._text = ""
            self._context = ()
            self._pending = self._pending[1:]
        return any(string in text for string in self._strings)


class StopMatchers:
    """Makes each request's `StopMatcher`. The tokenizer is loaded for the first request that has stop strings."""

    def __init__(self, model: ModelSettings) -> None:
        self._model = model

    def for_request(self, sampling: SamplingParams) -> StopMatcher | None:
        if not sampling.stop:
            return None
        decode, vocabulary = self._decoding
        return StopMatcher(sampling.stop, decode, vocabulary)

    @cached_property
    def _decoding(self) -> tuple[Decode, frozenset[int]]:
        tokenizer = open_tokenizer(self._model)

        @lru_cache(_CACHED_DECODES)
        def decode(token_ids: tuple[int, ...]) -> str:
            return str(tokenizer.decode(list(token_ids), skip_special_tokens=False, clean_up_tokenization_spaces=False))

        return decode, frozenset(tokenizer.get_vocab().values())
