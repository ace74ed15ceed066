"""Runs a program for one test. The text of this file is sent to the sandbox, with a call of `run_test`.

It reports the values that the program computed, and the grader compares them outside. A server's Python may be older
than the trainer's, and has no rlcore.
"""

from __future__ import annotations

import builtins
import json
import sys
import types
from typing import Any

# Solutions in verl's data sets use these modules, and the names in them, without importing them.
_PRELOADED = "string re datetime collections heapq bisect copy math random statistics itertools functools operator io"
_MODULES = [*_PRELOADED.split(), "sys", "json", "builtins", "typing"]
_TRUSTED_MODULES = ("datetime", "decimal", "fractions", "numpy", "sympy")


def canonical(value: Any) -> str:
    """Returns text that is the same for equal plain values. No object's own `__eq__` has a say in it."""
    if value is None:
        return "None"
    if isinstance(value, int):
        return hex(value)  # unlike `str`, it takes any number of digits
    if isinstance(value, float):
        return hex(int(value)) if float.is_integer(value) else float.__repr__(value)
    if isinstance(value, complex):
        return f"{canonical(value.real)}+{canonical(value.imag)}j" if value.imag else canonical(value.real)
    if isinstance(value, str):
        return json.dumps(value)
    if isinstance(value, (bytes, bytearray)):
        return repr(bytes(value))
    if isinstance(value, list):
        return f"[{','.join(map(canonical, value))}]"
    if isinstance(value, tuple):
        return f"({','.join(map(canonical, value))})"
    if isinstance(value, (set, frozenset, type({}.keys()))):
        return f"set({','.join(sorted(map(canonical, value)))})"
    if isinstance(value, dict):
        return f"dict({','.join(sorted(map(canonical, value.items())))})"
    if hasattr(value, "item") and getattr(value, "size", None) == 1:  # one of numpy's numbers
        return canonical(value.item())
    if _is_trusted(value) and hasattr(value, "__float__") and value == float(value):  # such as a Decimal
        return canonical(float(value))
    raise TypeError(f"a {type(value).__name__} is not a plain value")


class _Opaque:
    """Holds an object of the program's own class, so that it can be compared only with another such object."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Opaque) and self._value == other._value

    def __lt__(self, other: _Opaque) -> bool:
        return self._value < other._value

    def __le__(self, other: _Opaque) -> bool:
        return self._value <= other._value

    def __sub__(self, other: _Opaque) -> _Opaque:
        return _Opaque(self._value - other._value)

    def __contains__(self, item: Any) -> bool:
        return (item._value if isinstance(item, _Opaque) else item) in self._value

    def __hash__(self) -> int:
        return hash(self._value)


def _guarded(value: Any) -> Any:
    """Returns a copy of an assertion's operand in which no comparison with a plain value is the program's own."""
    if isinstance(value, dict):
        return {_guarded(key): _guarded(item) for key, item in value.items()}
    for container in (list, tuple, set, frozenset):
        if isinstance(value, container):
            return container(map(_guarded, value))
    if isinstance(value, _Opaque) or _is_trusted(value):
        return value
    for kind in (int, float, str):
        if isinstance(value, kind):  # a subclass, such as an enum
            return json.loads(json.dumps(value))
    return _Opaque(value)


def _is_trusted(value: Any) -> bool:
    """Whether its class comes from a library. A class that only claims so is not found in the library's module."""
    kind = type(value)
    if not kind.__flags__ & (1 << 9):  # the flag of classes that are made at run time
        return True
    module = kind.__module__
    return module.split(".")[0] in _TRUSTED_MODULES and getattr(sys.modules.get(module), kind.__name__, None) is kind


def _open(file: Any, *arguments: Any, **keywords: Any) -> Any:
    """Some solutions read `/dev/stdin`, which the sandbox lacks."""
    return builtins.open(0 if file == "/dev/stdin" else file, *arguments, **keywords)


def _new_namespace(name: str) -> dict[str, Any]:
    module = types.ModuleType(name)
    sys.modules["__runner__"] = sys.modules["__main__"]  # keeps this module alive
    sys.modules["__main__"] = sys.modules[name] = module
    namespace = vars(module)
    for statement in ("from {} import *", "import {}"):
        exec("\n".join(map(statement.format, _MODULES)), namespace)
    namespace["open"] = _open
    return namespace


def _run_assertions(assertions: str, namespace: dict[str, Any]) -> list[str]:
    reports = []
    namespace["__report__"] = lambda number, value: reports.append(f"{number} {canonical(value)}")
    namespace["__guarded__"] = _guarded
    namespace["__name__"] = "__main__"
    try:
        exec(compile(assertions, "<test>", "exec", dont_inherit=True), namespace)
    except SystemExit as ending:
        frames = ending.__traceback__
        while frames and frames.tb_next:
            frames = frames.tb_next
        # `unittest.main` exits once its tests have run. Any other exit has cut the assertions short.
        if ending.code or frames is None or frames.tb_frame.f_globals.get("__name__") != "unittest.main":
            raise
    return reports


def _call(function: str, arguments: list[Any], namespace: dict[str, Any], preloaded: Any) -> str:
    target = namespace.get(function)
    if hasattr(namespace.get("Solution"), function):
        target = getattr(namespace["Solution"](), function)
    if target is None or target is preloaded:
        raise NameError(f"the program does not define {function}")
    # The expected value is JSON, in which a tuple is a list and every key is a string.
    as_json = json.dumps(target(*arguments), default=lambda array: array.tolist())
    return f"result {canonical(json.loads(as_json))}"


def run_test(program: str, is_script: bool, function: str | None, assertions: str | None, marker: str) -> None:
    """Runs the program, the assertions, and the function on the arguments in stdin. Then prints the reports."""
    sys.setrecursionlimit(600_000)
    getattr(sys, "set_int_max_str_digits", lambda _: None)(0)
    arguments = [json.loads(line) for line in sys.stdin] if function else []
    if arguments and isinstance(arguments[0], dict) and all(key.lstrip("-").isdecimal() for key in arguments[0]):
        arguments[0] = {int(key): value for key, value in arguments[0].items()}  # JSON has made them strings
    stdout = sys.stdout
    namespace = _new_namespace("__main__" if is_script else "solution")
    preloaded = namespace.get(function or "")
    exec(compile(program, "<program>", "exec", dont_inherit=True), namespace)
    reports = _run_assertions(assertions, namespace) if assertions else []
    if function:
        reports.append(_call(function, arguments, namespace, preloaded))
    if function or assertions:
        print(marker, *reports, sep="\n", file=stdout)
