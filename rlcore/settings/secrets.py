"""Keeps secrets out of the settings that a run stores and shows."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from rlcore.secrets.detection import (
    REDACTED,
    assigned_secrets,
    is_secret,
    is_secret_argument,
    is_secret_entry,
    is_secret_name,
    secrets_in_text,
)
from rlcore.secrets.redaction import redact, remember_secrets, replace_secrets
from rlcore.settings.schema import Settings

Names = tuple[str, ...]  # the names on the way from the top of the settings to a value

_ENVIRONMENT_REFERENCE = re.compile(r"""\$\{\s*oc\.env\s*:\s*['"]?(\w+)['"]?\s*(?:,\s*['"]?([^}'"]*))?""")


def redacted_settings(settings: Settings) -> dict[str, Any]:
    """The settings as JSON values, with `REDACTED` in the place of each secret."""
    tree = settings.model_dump(mode="json")
    remember_secrets_in(tree)
    return dict(redacted_value("", tree))


def is_same_setting(key: str, stored: Any, current: Any) -> bool:
    """Whether the dotted `key` is unchanged between a checkpoint's settings and `redacted_settings` of a launch.

    One secret counts as the same as any other, so rotating a key changes nothing.
    """
    return bool(stored == current) or _same_but_for_secrets(redacted_value(key, stored), current)


def redacted_value(key: str, stored: Any) -> Any:
    """A value or section at the dotted `key`, made safe to show. Earlier releases stored secrets as they were."""
    return _redacted(tuple(key.split(".")), stored)


def remember_secrets_in(value: Any, key: str = "") -> None:
    """Makes `redact` remove the secrets of a value or section at the dotted `key`, which may still hold `${...}`."""
    remember_secrets(
        [secret for names, leaf in _leaves(tuple(key.split(".")), value) for secret in _secrets(names, leaf)]
    )


def holds_marker(value: Any) -> bool:
    """Whether a secret was removed from `value`, as in the config.yaml of a run folder."""
    return REDACTED in json.dumps(value, default=str)


def _leaves(names: Names, value: Any) -> Iterator[tuple[Names, Any]]:
    if isinstance(value, Mapping):
        for name, entry in value.items():
            yield from _leaves((*names, str(name)), entry)
    elif isinstance(value, list | tuple):
        for item_names, item in _items(names, value):
            yield from _leaves(item_names, item)
    else:
        yield names, value


def _redacted(names: Names, value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _redacted((*names, str(name)), entry) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_redacted(item_names, item) for item_names, item in _items(names, value)]
    if _is_secret_setting(names, value):
        return REDACTED
    if isinstance(value, str):
        text = replace_secrets(value, _secrets(names, value))
        return redact(text, keep_words=not _is_keyword_argument(names))
    return value


def _items(names: Names, items: list[Any] | tuple[Any, ...]) -> Iterator[tuple[Names, Any]]:
    """An item goes by its list's name, or by the item before it, as in [Authorization, ...] or [--api-key, ...]."""
    for previous, item in zip([None, *items], items, strict=False):
        is_named = isinstance(previous, str) and re.fullmatch(r"[A-Za-z_-]+", previous) and is_secret_name(previous)
        yield (*names, str(previous)) if is_named else names, item


def _is_secret_setting(names: Names, value: Any) -> bool:
    *sections, name = names
    return is_secret(name, value) or any(is_secret_entry(section, name, value) for section in sections)


def _is_keyword_argument(names: Names) -> bool:
    """These can be anything. The schema's own settings are paths, names and numbers, which a run reads back."""
    return any(name.endswith("kwargs") for name in names[:-1])


def _secrets(names: Names, value: Any) -> Iterator[str]:
    if _is_secret_setting(names, value):
        yield str(value)
    if not isinstance(value, str):
        return
    yield from secrets_in_text(value)
    yield from (secret for secret in assigned_secrets(value) if not secret.startswith("${"))
    for variable, default in _ENVIRONMENT_REFERENCE.findall(value):
        for candidate in (os.environ.get(variable, ""), default):
            is_named_secret = _is_secret_setting(names, candidate) or is_secret(variable, candidate)
            if is_named_secret or (_is_keyword_argument(names) and is_secret_argument(names[-1], variable, candidate)):
                yield candidate


def _same_but_for_secrets(stored: Any, current: Any) -> bool:
    if isinstance(stored, list) and isinstance(current, list):
        if stored and current and all(item == REDACTED for item in stored + current):
            return True  # a pool of keys may grow or shrink
        return len(stored) == len(current) and all(map(_same_but_for_secrets, stored, current))
    if isinstance(stored, dict) and isinstance(current, dict):
        return stored.keys() == current.keys() and all(_same_but_for_secrets(stored[k], current[k]) for k in stored)
    if isinstance(stored, str) and isinstance(current, str) and (REDACTED in stored) != (REDACTED in current):
        # Only one side could tell that it held a secret, as when that came from the environment under a plain name.
        marked, plain = (stored, current) if REDACTED in stored else (current, stored)
        return re.fullmatch(r"\S+".join(map(re.escape, marked.split(REDACTED))), plain) is not None
    return bool(stored == current)
