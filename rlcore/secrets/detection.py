"""Tells a secret from an ordinary value, by the name that it has and by its form. docs/secrets.md has the rules."""

import os
import re
from collections.abc import Iterator
from functools import lru_cache

REDACTED = "<redacted>"

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# These are looked for in a name's letters, so that PGPASSWORD and apiKey count too.
_SECRET_PHRASE = re.compile(
    r"passw(?:or)?d|passphrase|passcode|secret(?!ar)|credential|authori[sz]ation|cookie|bearer"
    r"|(?:api|access|private|auth|license|subscription|signing|account)key"
    r"|(?:api|access|auth|refresh|session|security|hf|hub)token(?!i[sz]|s)"
)
_SECRET_LAST_WORDS = {"auth", "creds", "pwd", "pw", "jwt"}
# These name a secret as often as something else: judge_key and answer_key, or github_token and eos_token.
_AMBIGUOUS_LAST_WORDS = {"key", "keys", "token", "tokens", "pass", "pat", "sig", "signature", "ak", "sk"}
_ORDINARY_QUALIFIERS = {
    *("prompt", "answer", "question", "response", "solution", "truth", "label", "target", "input", "output"),
    *("fn", "reward", "score", "metric", "column", "field", "source", "sort", "group", "index", "cache", "public"),
    *("image", "video", "audio", "text", "content", "message", "messages", "tools", "function"),
    *("eos", "bos", "pad", "unk", "sep", "cls", "mask", "stop", "start", "end", "think", "special", "max", "min"),
    *("yes", "no", "good", "bad", "positive", "negative", "correct", "incorrect", "right", "wrong", "gt", "gold"),
}
# A name that ends in one of these is about a secret and holds none, as api_key_file does.
_DESCRIPTIVE_LAST_WORDS = {
    *("path", "file", "dir", "folder", "env", "var", "variable", "name", "type", "mode", "method", "scheme"),
    *("length", "len", "limit", "count", "ids", "word", "number", "pattern", "regex", "prompt", "template"),
    *("model", "version", "region", "host", "port", "url", "endpoint", "user", "username", "project"),
    *("seed", "timeout", "seconds", "weight", "bonus", "penalty"),
}

_KEY_OF_A_PROVIDER = re.compile(
    r"(?<![\w-])(?:sk-(?=[\w-]{0,200}[A-Z\d])[\w-]{16,}|(?:hf|gsk|gh[opsu])_[A-Za-z\d]{30,}|github_pat_\w{30,}"
    r"|(?:xai|xox[abp]|glpat|nvapi)-[\w-]{20,}|AKIA[A-Z\d]{16}|AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})"
)
# A password may hold a slash, but digits and then a slash are a port.
_URL_PASSWORD = re.compile(r"://[^\s/:@]{0,200}:(?!\d+[/?])([^\s'\"]{1,200}?)@(?![^\s/@'\"]{0,200}@)")
_URL_USER = re.compile(r"://([\w.~%-]{16,200}):?@")
_URL_PARAMETER = re.compile(r"[?&]([\w-]{1,60})=([^\s&#'\"]+)")
_AFTER_SCHEME = re.compile(r"\b(?:Bearer|Basic|Token) +([\w.~+/=-]{8,})")
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]{2,60})(?=['"]?(=|: ?| )['"]?([^\s'",;&}\]]{1,500}))""")
_INTERPOLATION = re.compile(r"(?:\w+ )?\$\{[\w.:]+\}")


def is_secret(name: str, value: object) -> bool:
    """Whether `value` is a secret as a whole, given the name of the setting or variable that holds it."""
    if isinstance(value, int) and not isinstance(value, bool):
        return is_secret_name(name) and value >= 1000
    if not isinstance(value, str) or not _may_be_secret(value):
        return False
    if is_secret_name(name):
        return True
    if not _is_ambiguous_name(name) or _is_readable_name(value):
        return False
    if _words(name)[-1] == "token":  # a tokenizer's is markup or a short word, such as </s>, #### or Yes
        return looks_generated(value) or re.fullmatch(r"\w{6,}", value) is not None
    return looks_generated(value)


def is_secret_entry(section: str, name: str, value: object) -> bool:
    """Whether the entry `name` is a secret because it lies in `section`, such as `credentials` or `api_keys`."""
    text = str(value)
    is_description = _is_descriptive_name(name) and ("://" in text or not looks_generated(text))
    return is_secret(section, value) and not is_description


def is_secret_name(name: str) -> bool:
    """Whether the name alone says that it holds a secret."""
    words = _words(name)
    if "webhook" in words:  # its address is all that it takes to use it
        return True
    if not words or _is_descriptive_name(name):
        return False
    return words[-1] in _SECRET_LAST_WORDS or _SECRET_PHRASE.search("".join(words)) is not None


def is_secret_argument(name: str, variable: str, value: str) -> bool:
    """Whether the value of an environment variable is a secret, when it fills the keyword argument `name`.

    People keep a value out of their scripts mostly because it is secret, so it is one unless something says otherwise.
    """
    if _is_ambiguous_name(variable) and _may_be_secret(value):
        return True
    is_described = _is_descriptive_name(name) or _is_descriptive_name(variable)
    is_location = value.startswith(("/", "~", "./", "../")) or "://" in value or os.path.exists(value)
    is_number = re.fullmatch(r"[-+\d.e]{1,12}", value) is not None
    return looks_generated(value) and not (is_described or is_location or is_number)


def looks_generated(value: str) -> bool:
    """Whether it could be a key, and is not a short word, a column's name, a sentence or markup."""
    is_plain_name = re.fullmatch(r"[A-Z]?[a-z]{1,14}(?:[_.][a-z]{1,14}){0,3}[:,.]?", value) is not None
    is_plain_name = is_plain_name and _SECRET_PHRASE.search(value) is None
    return not is_plain_name and re.fullmatch(r"[^\s<>|\\]{7,}", value) is not None and any(map(str.isalnum, value))


def secrets_in_text(text: str) -> Iterator[str]:
    """The parts of any text that are secrets by their form: a provider's key, or a credential in a URL or header."""
    yield from _KEY_OF_A_PROVIDER.findall(text)
    yield from (value for value in _AFTER_SCHEME.findall(text) if looks_generated(value) and re.search(r"\d", value))
    if "://" in text:
        yield from filter(_may_be_secret, _URL_PASSWORD.findall(text))
        yield from _URL_USER.findall(text)
        for name, value in _URL_PARAMETER.findall(text):
            if is_secret(name, value) or (name == "code" and len(value) >= 20):
                yield value


def assigned_secrets(text: str) -> Iterator[str]:
    """The secrets in a setting that is itself a list of options: JSON, a header, a connection string or a command."""
    for name, separator, value in _ASSIGNMENT.findall(text):
        if separator == " " and not name.startswith("--"):
            continue
        # After a colon, an ordinary word is more likely part of a sentence in a prompt.
        if is_secret(name, value) and (separator == "=" or looks_generated(value)):
            yield value


def _may_be_secret(value: str) -> bool:
    """False for what only stands for a secret: the marker, a reference to another value, or the path of a file."""
    if value in ("", "???") or REDACTED in value or _INTERPOLATION.fullmatch(value):
        return False
    return not ("/" in value and os.path.exists(value))


def _is_ambiguous_name(name: str) -> bool:
    words = _words(name)
    return bool(_AMBIGUOUS_LAST_WORDS.intersection(words[-1:])) and _ORDINARY_QUALIFIERS.isdisjoint(words[-2:-1])


def _is_readable_name(value: str) -> bool:
    """Whether it is a capitalised word, or a name with a version, as in Correct, rubric_v2 and gpt-4o-mini."""
    is_readable = re.fullmatch(r"[A-Z][a-z]{1,11}|(?:[a-z]{1,12}[_-])+v?\d(?:\.\d)?[a-z]?(?:[_-][a-z]{1,12})*", value)
    mentions_a_secret = is_secret_name(value) or not {"tok", *_AMBIGUOUS_LAST_WORDS}.isdisjoint(_words(value))
    return bool(is_readable) and not mentions_a_secret


def _is_descriptive_name(name: str) -> bool:
    return bool(_DESCRIPTIVE_LAST_WORDS.intersection(_words(name)[-1:]))


@lru_cache(maxsize=1024)
def _words(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]
