"""Two repairs to math-verify, made whenever it is imported, so that a grade does not depend on who imports it or when.

This module imports neither math-verify nor sympy, which take a second.
"""

import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


@cache
def repair_math_verify() -> None:
    """Repairs what this process has imported of math-verify, and what it imports from now on."""
    sys.meta_path.insert(0, _RepairingFinder())
    for name, repair in _REPAIRS.items():
        if name in sys.modules:
            repair(sys.modules[name])


def _add_missing_rule(module: Any) -> None:
    """Hydra pins antlr 4.9. The parser made for that version lacks a rule that its caller asks about.

    Without the rule, an answer such as `25\\%` does not parse.
    """
    if not hasattr(module.PSParser.AtomContext, "FUNC_GAMMA"):
        module.PSParser.AtomContext.FUNC_GAMMA = lambda _: None


def _allow_threads(module: Any) -> None:
    """math-verify's time limits use a signal, so any other thread than the main one gets an error for every answer.

    There the call runs without them, and the deadline of the whole grade is its limit.
    """
    timeout_by_signal = module.timeout

    def timeout(timeout_seconds: int | None = 10) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            limited = timeout_by_signal(timeout_seconds)(function)

            def call(*args: Any, **kwargs: Any) -> Any:
                on_main_thread = threading.current_thread() is threading.main_thread()
                return (limited if on_main_thread else function)(*args, **kwargs)

            return call

        return decorate

    module.timeout = timeout


_REPAIRS = {
    "latex2sympy2_extended.antlr_parser": _add_missing_rule,
    "math_verify.grader": _allow_threads,
    "math_verify.metric": _allow_threads,
    "math_verify.parser": _allow_threads,
}


class _RepairingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _REPAIRS[module.__name__](module)


class _RepairingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _REPAIRS else None
        if spec is not None and spec.origin is not None:
            spec.loader = _RepairingLoader(name, spec.origin)
        return spec
