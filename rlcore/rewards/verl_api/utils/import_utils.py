"""Stands in for `verl.utils.import_utils`."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from rlcore import user_code

Decorated = TypeVar("Decorated")


def deprecated(replacement: str = "") -> Callable[[Decorated], Decorated]:
    """A decorator that leaves the function as it is. verl's also warns at each call."""
    return lambda decorated: decorated


def load_module(module_path: str, module_name: str | None = None) -> ModuleType | None:
    """Runs a file or imports `pkg://MODULE`. None for an empty path."""
    return user_code.load_module(module_path, "module", "the path in your code") if module_path else None


def load_extern_object(module_path: str, object_name: str) -> Any:
    return getattr(load_module(module_path), object_name)


def load_extern_type(file_path: str, type_name: str) -> Any:
    return load_extern_object(file_path, type_name)
