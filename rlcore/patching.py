"""Replaces part of a library for a short time, where the library has no option for what rlcore needs."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def replaced_attribute(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Sets an attribute of a class or a module inside the `with` block, for every thread of the process.

    Raises `KeyError` if `owner` does not define `name`, so a library that renames it cannot go unnoticed.
    """
    original = vars(owner)[name]  # Unlike getattr, this keeps a staticmethod's wrapper.
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
