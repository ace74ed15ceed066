"""Reads a function's bytecode to tell, before it runs, whether it awaits, blocks, or needs one event loop."""

import dis
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from rlcore.user_code.folders import is_user_module

# Functions and classes that wait without awaiting, by their top-level package and name.
_BLOCKING = {
    "time": {"sleep"},
    "openai": {"OpenAI", "AzureOpenAI"},
    "httpx": {"Client", "get", "post", "put", "patch", "delete", "request", "stream"},
    "requests": {"Session", "get", "post", "put", "patch", "delete", "request"},
    "subprocess": {"run", "call", "check_call", "check_output", "Popen"},
    "urllib": {"urlopen"},
}
_MOVES_WORK_TO_A_THREAD = {"to_thread", "run_in_executor"}


def plain_function(function: Callable[..., Any]) -> tuple[Any, Any]:
    """The function behind a partial, a method or a callable object, and the object that it is bound to, or None."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function) and not inspect.isclass(function):
        function = function.__call__  # type: ignore[operator]
    if isinstance(function, MethodType):
        return function.__func__, function.__self__
    return function, None


def awaits(function: FunctionType) -> bool:
    """Whether an `async def` function can ever be suspended."""
    return any(operation == "YIELD_VALUE" for operation, _ in _instructions(function.__code__))


def calls_blocking_code(function: FunctionType, owner: Any) -> bool:
    """Whether the function, or one of the user's that it calls, uses a well-known blocking call or client."""
    return any(_is_blocking(value) for value in _used_values(function, owner, set(), into_threads=False))


def shares_async_objects(function: FunctionType, owner: Any) -> bool:
    """Whether the function uses an object that outlives the call and belongs to one event loop.

    Semaphores, locks and asynchronous clients all support `async with`, which is how they are recognised.
    """
    return any(hasattr(type(value), "__aenter__") for value in _used_values(function, owner, set(), into_threads=True))


def _is_blocking(value: Any) -> bool:
    named = value if issubclass(type(value), type | FunctionType | type(len)) else type(value)
    return named.__name__ in _BLOCKING.get(str(named.__module__).partition(".")[0], ())


def _used_values(function: FunctionType, owner: Any, visited: set[CodeType], into_threads: bool) -> Iterator[Any]:
    """The globals, captured variables and attributes that the function names, and those of the user's that it calls."""
    if function.__code__ in visited:
        return
    visited.add(function.__code__)
    if not into_threads and _MOVES_WORK_TO_A_THREAD.intersection(function.__code__.co_names):
        return
    for value in _named_values(function, function.__code__, owner):
        yield value
        if type(value) is FunctionType and is_user_module(value.__globals__):
            yield from _used_values(value, owner, visited, into_threads)


def _named_values(function: FunctionType, code: CodeType, owner: Any) -> Iterator[Any]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    value = None
    imported = None
    for operation, name in _instructions(code):
        if isinstance(name, CodeType):
            yield from _named_values(function, name, owner)
        if operation == "LOAD_GLOBAL":
            value = function.__globals__.get(name)
        elif operation in ("LOAD_ATTR", "LOAD_METHOD") and value is not None:
            value = inspect.getattr_static(value, name, None)  # which runs no property
        elif operation == "IMPORT_NAME":
            imported = sys.modules.get(name)
        elif operation == "IMPORT_FROM" and isinstance(imported, ModuleType):
            value = vars(imported).get(name)
        elif operation == "LOAD_DEREF" and name in cells:
            value = _cell_value(cells[name])
        elif operation.startswith(("LOAD_FAST", "LOAD_DEREF")):
            local = name[-1] if isinstance(name, tuple) else name
            value = owner if local in ("self", "cls") else sys.modules.get(local)  # as after `import time` in the body
        else:
            value = None
        if value is not None:
            yield value


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # the variable has no value yet
        return None


@lru_cache(maxsize=4096)
def _instructions(code: CodeType) -> list[tuple[str, Any]]:
    return [(step.opname, step.argval) for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
