"""Loads the user's reward files and plugins, and decides what the imports in them mean."""

from rlcore.user_code.loading import describe, load_module
from rlcore.user_code.sources import source_files

__all__ = ["describe", "load_module", "source_files"]
