"""Objects that a Python caller gives in place of files: rewards, tools, environments, agents and data.

Each is known by a location such as `python://reward` while the call lasts. The settings hold that location where they
would hold a path, so the rest of a run treats both alike.
"""

import dis
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from rlcore.errors import UserError, first_line

SCHEME = "python://"
_OBJECTS: dict[str, Any] = {}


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
            culprits = [variable for variable, value in variables_of(function).items() if not _can_pickle(value)]
            uses = f"`{culprits[0]}`" if culprits else "an object"
            raise UserError(
                f"The reward {name} runs in processes of its own, and uses {uses}, which cannot be copied to them: "
                f"{first_line(error)}.\nMake that object inside the function, or import it from a module of yours."
            ) from error
    return bytes(cloudpickle.dumps(provided(location)))


def variables_of(function: Any) -> dict[str, Any]:
    """The globals and captured variables that a function reads, or the attributes of a callable object."""
    if not isinstance(function, FunctionType):
        return dict(getattr(function, "__dict__", {}))
    names = {each.argval for each in instructions_in(function.__code__) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    variables = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            variables[name] = cell.cell_contents
    return dict(sorted(variables.items()))


def instructions_in(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of the functions and comprehensions inside the code are included."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions_in(constant)


def _can_pickle(value: Any) -> bool:
    try:
        cloudpickle.dumps(value)
    except Exception:
        return False
    return True
