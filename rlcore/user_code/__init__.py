"""Loads the user's reward files, plugins and tools, and decides what the imports in them mean."""

from rlcore.user_code.loading import describe, import_module_near, load_module
from rlcore.user_code.sources import source_files

__all__ = ["describe", "import_module_near", "load_module", "source_files"]
