"""Resolves the user's paths, and writes files in a way that survives a crash."""

import os
from pathlib import Path


def absolute(path: str | Path) -> Path:
    """Resolves `~` and relative paths in this process, since a worker may have another home and working folder."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def replace_text(path: Path, text: str) -> None:
    """Replaces a file atomically, so that a reader sees either the old text or the new."""
    draft = path.with_name(f".{path.name}.partial")
    draft.write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    draft.replace(path)


def flush_to_disk(path: Path) -> None:
    """Calls `fsync` on a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
