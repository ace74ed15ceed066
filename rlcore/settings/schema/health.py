"""Settings under `health`."""

from typing import Literal

from rlcore.settings.schema.kinds import Count, Section, Share


class HealthSettings(Section):
    action: Literal["warn", "stop", "rollback"] = "warn"
    """What to do on [a collapse](troubleshooting.md#when-a-run-collapses). `stop` saves, and exits with status 3."""
    max_rollbacks: Count = 3
    """After this many rollbacks, another collapse stops the run."""
    lr_factor: Share = 0.25
    """Each rollback multiplies the actor's learning rate by this."""
