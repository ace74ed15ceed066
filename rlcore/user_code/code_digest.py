"""Hashes code that a Python caller gives, which has no file, so that a later call notices an edit."""

import hashlib
import inspect
import re
import sys
from argparse import Namespace
from collections.abc import Iterator
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from rlcore.user_code.folders import is_user_module
from rlcore.user_code.provided import instructions_in, provided, variables_of

_PLAIN_TYPES = (str, bytes, Number, Enum, PurePath, range, type(None))


def code_digest(location: str, with_state: bool) -> str:
    """Hashes the code at `location`, the user's other code that it names, and the values that they use.

    Without `with_state`, lists, sets, dicts and the attributes of objects are left out, since code that runs in the
    calling process may change them.
    """
    digest = hashlib.sha256()
    seen: dict[int, Any] = {}  # it holds each object, so that no other one gets its id
    for function in provided(location).values():
        module = getattr(getattr(function, "func", function), "__module__", None)
        pending = [function]
        while pending:
            value = pending.pop()
            if isinstance(value, _PLAIN_TYPES):
                digest.update(f"{value!r},".encode(errors="backslashreplace"))
            elif id(value) not in seen:
                if not isinstance(value, tuple | frozenset | CodeType):  # Python may or may not share equal constants
                    seen[id(value)] = value
                pending += _parts_of(value, module, with_state)
    return digest.hexdigest()


def _parts_of(value: Any, module: str | None, with_state: bool) -> list[Any]:
    """What an object's behaviour depends on. A library's code counts by its name alone, unless it is in `module`."""
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_varnames, value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, *value.keywords.items()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, cached_property):
        return [value.func]
    if isinstance(value, FunctionType | type) and not _is_own(value.__module__, module):
        return [value.__module__, value.__qualname__]
    if isinstance(value, FunctionType):
        defaults = [value.__defaults__, *(value.__kwdefaults__ or {}).items()]
        return [value.__code__, *defaults, *_values_read_by(value, module)]
    if isinstance(value, type):
        # Python and libraries keep their own records in a class, some with addresses, under names like `__slotnames__`.
        members = vars(value).items()
        own = [member for name, member in members if not name.startswith("__") or isinstance(member, FunctionType)]
        return [*value.__bases__, *own]
    if isinstance(value, re.Pattern):
        return [value.pattern, value.flags]
    if isinstance(value, tuple) or (with_state and isinstance(value, list)):
        return list(value)
    if isinstance(value, frozenset) or (with_state and isinstance(value, set)):
        return sorted(repr(item) for item in value if isinstance(item, _PLAIN_TYPES))
    if with_state and isinstance(value, dict):
        return list(value.items())
    if with_state and type(value).__module__ == "numpy" and hasattr(value, "tolist"):
        return [value.tolist()]
    if isinstance(value, SimpleNamespace | Namespace) or _is_own(type(value).__module__, module):
        return [type(value), object.__getstate__(value) if with_state else None]
    if type(value).__module__ == "functools":  # such as a function under `cache`
        return [getattr(value, "__wrapped__", None)]
    return []


def _is_own(name: str, module: str | None) -> bool:
    return name in (module, "__main__") or is_user_module(getattr(sys.modules.get(name), "__dict__", {}))


def _values_read_by(function: FunctionType, module: str | None) -> Iterator[Any]:
    """A variable that the function assigns, such as a count of its calls, is left out."""
    instructions = list(instructions_in(function.__code__))
    assigned = {each.argval for each in instructions if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    attributes = sorted({each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")})
    for name, value in variables_of(function).items():
        if isinstance(value, ModuleType) and _is_own(value.__name__, module):
            yield from map(vars(value).get, attributes)
        elif name not in assigned:
            yield value
