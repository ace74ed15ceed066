"""Paths as the user meant them."""

import os
from pathlib import Path


def absolute(path: str | Path) -> Path:
    """Resolves `~` and relative paths here, since a worker has another home and working folder."""
    return Path(os.path.abspath(os.path.expanduser(path)))
