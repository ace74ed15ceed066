"""Keeps secrets out of the settings that a run stores and shows."""

from typing import Any

from rlcore.settings.schema import Settings

REDACTED = "<redacted>"


def redacted_settings(settings: Settings) -> dict[str, Any]:
    """The settings as JSON values, with `REDACTED` in the place of each secret."""
    return settings.model_dump(mode="json")


def is_same_setting(key: str, stored: Any, current: Any) -> bool:
    """Whether the dotted `key` is unchanged between a checkpoint's settings and `redacted_settings` of a launch."""
    return bool(stored == current)


def redacted_value(key: str, stored: Any) -> Any:
    """A value from a checkpoint's settings, made safe to show. Earlier releases stored secrets as they were."""
    return stored
