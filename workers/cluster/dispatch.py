"""The decorator that says how a worker method's arguments are split and its results joined."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlcore.batching.partition import split_evenly
from rlcore.types import Metrics

Arguments = tuple[Any, ...]
Split = Callable[[Arguments, int], list[Arguments]]  # the call's arguments and the worker count, to each rank's
Join = Callable[[list[Any]], Any]  # the results in rank order, to the call's
Method = TypeVar("Method", bound=Callable[..., Any])


def to_all(arguments: Arguments, workers: int) -> list[Arguments]:
    return [arguments] * workers


def by_count(arguments: Arguments, workers: int) -> list[Arguments]:
    """Cuts the first argument, a list, into runs of near-equal length."""
    items, *rest = arguments
    bounds = [len(items) * rank // workers for rank in range(workers + 1)]
    return [(items[start:end], *rest) for start, end in pairwise(bounds)]


def by_tokens(arguments: Arguments, workers: int) -> list[Arguments]:
    """Cuts the first argument, a batch, into runs of near-equal work. A rank may get no rows."""
    batch, *rest = arguments
    return [(batch.select(rows), *rest) for rows in split_evenly(batch, workers)]


def first(results: list[Any]) -> Any:
    return results[0]


def concatenate(results: list[Tensor]) -> Tensor:
    """Joins tensors of [response tokens of a rank] into [response tokens]."""
    return torch.cat(results)


def add_up(results: list[Metrics]) -> Metrics:
    total: Metrics = {}
    for metrics in results:
        for name, value in metrics.items():
            total[name] = total.get(name, 0.0) + value
    return total


def merge(results: list[dict[Any, Any]]) -> dict[Any, Any]:
    return {key: value for result in results for key, value in result.items()}


def largest(results: list[Metrics]) -> Metrics:
    return {name: max(metrics[name] for metrics in results if name in metrics) for name in merge(results)}


@dataclass(frozen=True)
class Dispatch:
    split: Split
    join: Join


def dispatch(split: Split = to_all, join: Join = first) -> Callable[[Method], Method]:
    """Lets a worker group call the method.

    A plain method runs on the worker's device thread. A coroutine runs on its event loop, and must not block.
    An async generator is for `WorkerGroup.stream`, which passes its items on as they come and joins nothing.
    """

    def mark(method: Method) -> Method:
        method.dispatch = Dispatch(split, join)  # type: ignore[attr-defined]
        return method

    return mark
