"""Stands in for `verl.utils.rollout_trace`. Nothing is traced."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

Decorated = TypeVar("Decorated")


def rollout_trace_op(func: Decorated) -> Decorated:
    return func


def rollout_trace_attr(*args: Any, **kwargs: Any) -> AbstractContextManager[None]:
    return nullcontext()
