"""Paths as the user meant them, and writes that survive a crash."""

import os
from pathlib import Path


def absolute(path: str | Path) -> Path:
    """Resolves `~` and relative paths here, since a worker has another home and working folder."""
    return Path(os.path.abspath(os.path.expanduser(path)))


def replace_text(path: Path, text: str) -> None:
    """A reader finds the old text or the new, and never a part."""
    (draft := path.with_name(f".{path.name}.partial")).write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    draft.replace(path)


def flush_to_disk(path: Path) -> None:
    """A file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
