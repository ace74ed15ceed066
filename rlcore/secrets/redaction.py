"""Makes text safe to show or store: it has no secret, and it cannot steer a terminal.

The secrets are kept for the whole process, because any of its threads or errors may come to quote one.
"""

import json
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from urllib.parse import quote, unquote

from rlcore.secrets.detection import REDACTED, is_secret, looks_generated, secrets_in_text

# A shorter value, such as vLLM's customary key EMPTY, would match all kinds of ordinary text.
_SHORTEST_SECRET = 6
# A message that was cut short may end within a key, so a key is recognised by this many of its first characters.
_RECOGNISED_PREFIX = 16
# Control characters but the tab and the newline, characters that reorder or break lines, and halves of characters.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

_known_secrets: frozenset[str] = frozenset()


def remember_secrets(secrets: Iterable[str]) -> None:
    """From now on `redact` removes these, and the values of environment variables such as OPENAI_API_KEY."""
    global _known_secrets
    in_environment = [value for name, value in os.environ.items() if is_secret(name, value) and looks_generated(value)]
    spellings = {spelling for secret in (*secrets, *in_environment) for spelling in _spellings(secret)}
    _known_secrets |= {spelling for spelling in spellings if len(spelling) >= _SHORTEST_SECRET}


def redact(text: str, keep_words: bool = False) -> str:
    """Replaces the remembered secrets, and anything that is a secret by its form, with `REDACTED`.

    With `keep_words`, a password that is an ordinary word stays, since a path may have that word by chance.
    """
    text = _pattern(_known_secrets, keep_words).sub(REDACTED, text)
    return replace_secrets(text, secrets_in_text(text))


def replace_secrets(text: str, secrets: Iterable[str]) -> str:
    """Replaces each of `secrets` with `REDACTED`. A short one is replaced only where it stands as a value."""
    for secret in sorted(set(secrets), key=len, reverse=True):
        if looks_generated(secret):
            text = text.replace(secret, REDACTED)
        else:
            text = re.sub(rf"(?<=[=:'\" ]){re.escape(secret)}(?![\w:])", REDACTED, text)
    return text


def printable(text: str) -> str:
    """Redacts `text`, and writes its control characters as Python would in a string, such as `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], redact(text))


def _spellings(secret: str) -> set[str]:
    """The ways in which a program may print `secret`. A log is written line by line, so its long lines count too."""
    in_url = quote(secret, safe="", errors="replace")
    without_scheme = re.sub(r"^(?i:bearer|basic|token) +", "", secret.strip())
    lines = [line for line in secret.splitlines() if len(line) >= _RECOGNISED_PREFIX]
    return {secret, repr(secret)[1:-1], json.dumps(secret)[1:-1], in_url, unquote(secret), without_scheme, *lines}


@lru_cache(maxsize=2)
def _pattern(secrets: frozenset[str], keep_words: bool) -> re.Pattern[str]:
    words = {secret for secret in secrets if re.fullmatch(r"[\w.]+", secret) and not looks_generated(secret)}
    chosen = sorted(secrets - words if keep_words else secrets, key=len, reverse=True)
    whole = [re.escape(secret) for secret in chosen]
    prefixes = [secret[:_RECOGNISED_PREFIX] for secret in chosen if len(secret) > _RECOGNISED_PREFIX]
    cut_short = [rf"{prefix}[\w-]*" for prefix in prefixes if re.fullmatch(r"[\w-]+", prefix)]
    never = "(?!)"
    return re.compile("|".join([*whole, *cut_short]) or never)


remember_secrets([])
