"""Stands in for the part of `verl.utils.py_functional` that rewards use."""

import multiprocessing
from collections.abc import Callable
from functools import wraps
from typing import Any

from pebble import concurrent


def timeout_limit(seconds: float, use_signals: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that runs each call in a forked process, and raises TimeoutError after `seconds`."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        start = concurrent.process(timeout=seconds, daemon=False, context=multiprocessing.get_context("fork"))(function)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            return start(*args, **kwargs).result()

        return call

    return decorate
