"""Replaces part of a library or of the environment for a time, where there is no option for what rlcore needs."""

import os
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


@contextmanager
def environment_variables(**values: str) -> Iterator[None]:
    """Sets environment variables inside the `with` block, and then gives them their earlier state."""
    earlier = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in earlier.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
