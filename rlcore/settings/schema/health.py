"""Settings under `health`."""

from typing import Literal

from rlcore.settings.kinds import Count, Section, Share


class HealthSettings(Section):
    action: Literal["warn", "stop", "rollback"] = "warn"
    """What [a collapse](troubleshooting.md#when-a-run-collapses) leads to. `stop` saves, and exits with 3."""
    max_rollbacks: Count = 3
    """A collapse after so many rollbacks stops the run."""
    lr_factor: Share = 0.25
    """Each rollback multiplies the actor's learning rate by this."""
