"""Objects that a Python caller gives in place of files: rewards, tools, environments, agents and data.

Each is known by a location such as `python://reward` while the call lasts. The settings hold that location where they
would hold a path, so the rest of a run treats both alike.
"""

import hashlib
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from rlcore.errors import UserError, first_line

SCHEME = "python://"
_OBJECTS: dict[str, Any] = {}
_PLAIN_TYPES = (str, bytes, int, float, bool, type(None))
_DEEPEST_DIGEST = 12


def is_provided(location: str) -> bool:
    return location.startswith(SCHEME)


@contextmanager
def providing(objects: Mapping[str, Any]) -> Iterator[None]:
    """Makes each object known by its location inside the block. Code is a dict of objects by name."""
    _OBJECTS.update(objects)
    try:
        yield
    finally:
        for location in objects:
            del _OBJECTS[location]


def provided(location: str) -> Any:
    if location not in _OBJECTS:
        raise UserError(
            f"{location} stands for an object that was given in Python, and is not stored. "
            "Give it again, as an argument or as a file."
        )
    return _OBJECTS[location]


def provided_module(location: str) -> ModuleType:
    """The code at `location`, as if a file had defined it."""
    module = ModuleType(location)
    vars(module).update(provided(location), __all__=list(provided(location)), __file__=None)
    return module


def pickle_code(location: str) -> bytes:
    """Pickles the code at `location` for another process, with the functions and variables that it uses."""
    for name, function in provided(location).items():
        try:
            cloudpickle.dumps(function)
        except Exception as error:  # an object's own way to be pickled can raise anything
            culprits = [variable for variable, value in _variables_of(function).items() if not _can_pickle(value)]
            uses = f"`{culprits[0]}`" if culprits else "an object"
            raise UserError(
                f"The reward {name} runs in processes of its own, and uses {uses}, which cannot be copied to them: "
                f"{first_line(error)}.\nMake that object inside the function, or import it from a module of yours."
            ) from error
    return bytes(cloudpickle.dumps(provided(location)))


def code_digest(location: str, with_containers: bool) -> str:
    """Hashes the code at `location` and the constants that it uses, so that a later call notices an edit.

    Without `with_containers`, lists, sets and dicts are left out, since code that runs here may keep its state in them.
    """
    digest = hashlib.sha256()
    seen: set[int] = set()

    def add(value: Any, module: str | None, depth: int) -> None:
        if isinstance(value, _PLAIN_TYPES):
            digest.update(repr(value).encode(errors="backslashreplace"))
        elif id(value) not in seen and depth < _DEEPEST_DIGEST:
            if isinstance(value, FunctionType | type):
                seen.add(id(value))
            for part in _parts_of(value, module, with_containers):
                add(part, module, depth + 1)

    for function in provided(location).values():
        add(function, getattr(getattr(function, "func", function), "__module__", None), depth=0)
    return digest.hexdigest()


def _parts_of(value: Any, module: str | None, with_containers: bool) -> list[Any]:
    """What an object's behaviour depends on. Code from outside `module` counts by its name alone."""
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, partial):
        return [value.func, value.args, tuple(value.keywords.items())]
    if inspect.ismethod(value):
        return [value.__func__]
    if isinstance(value, FunctionType | type) and value.__module__ != module:
        return [value.__module__, value.__qualname__]
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, *_variables_of(value).values()]
    if isinstance(value, type):
        return [*value.__bases__, *(member for name, member in vars(value).items() if name != "__firstlineno__")]
    if isinstance(value, tuple) or (with_containers and isinstance(value, list)):
        return list(value)
    if isinstance(value, frozenset) or (with_containers and isinstance(value, set)):
        return sorted(repr(item) for item in value if isinstance(item, _PLAIN_TYPES))
    if with_containers and isinstance(value, dict):
        return list(value.items())
    if callable(value) and type(value).__module__ == module:
        return [type(value), getattr(value, "__dict__", None)]
    return []


def _variables_of(function: Any) -> dict[str, Any]:
    """The globals and captured variables that a function names, or the attributes of a callable object."""
    if not isinstance(function, FunctionType):
        return dict(getattr(function, "__dict__", {}))
    variables = {
        name: function.__globals__[name] for name in _names_in(function.__code__) & function.__globals__.keys()
    }
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        variables[name] = cell.cell_contents
    return dict(sorted(variables.items()))


def _names_in(code: CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
