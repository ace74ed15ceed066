"""The sandbox that rewards use in this process. A reward file is given no settings, so the scorer leaves them here."""

from rlcore.sandbox import Sandbox, open_sandbox
from rlcore.settings.schema.reward import RewardSettings

_settings = RewardSettings()


def use_settings(settings: RewardSettings) -> None:
    global _settings
    _settings = settings


def current_settings() -> RewardSettings:
    """Returns the run's reward settings, and outside a run the defaults."""
    return _settings


def current_sandbox(url: str | None = None, memory_limit_mb: int | None = None) -> Sandbox:
    """Returns the run's sandbox. An argument that is given replaces the setting of that name."""
    given = {name: value for name, value in {"url": url, "memory_limit_mb": memory_limit_mb}.items() if value}
    return open_sandbox(_settings.sandbox_fusion.model_copy(update=given))
