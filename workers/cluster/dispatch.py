"""The decorator that says how a worker method's arguments are split and its results joined."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import torch
from torch import Tensor

from rlcore.batching.partition import split_evenly
from rlcore.types import Metrics
from workers.cluster.parallel import ParallelDims

Arguments = tuple[Any, ...]
Split = Callable[[Arguments, int], list[Arguments]]  # (arguments, worker count) -> each rank's arguments
Join = Callable[[list[Any]], Any]  # the ranks' results, in rank order -> the result of the call
Method = TypeVar("Method", bound=Callable[..., Any])


def to_all(arguments: Arguments, workers: int) -> list[Arguments]:
    """Sends the same arguments to every rank."""
    return [arguments] * workers


def by_count(arguments: Arguments, workers: int) -> list[Arguments]:
    """Splits the first argument, a list, into contiguous parts of nearly equal length."""
    items, *rest = arguments
    bounds = [len(items) * rank // workers for rank in range(workers + 1)]
    return [(items[start:end], *rest) for start, end in pairwise(bounds)]


def by_tokens(arguments: Arguments, workers: int) -> list[Arguments]:
    """Splits the first argument, a batch, into parts with nearly equal token counts. A rank may get no rows."""
    batch, *rest = arguments
    return [(batch.select(rows), *rest) for rows in split_evenly(batch, workers)]


def first(results: list[Any]) -> Any:
    """Returns the result of rank 0."""
    return results[0]


def concatenate(results: list[Tensor]) -> Tensor:
    """Joins tensors of [response tokens of a rank] into [response tokens]."""
    return torch.cat(results)


def add_up(results: list[Metrics]) -> Metrics:
    """Sums each metric over the ranks."""
    total: Metrics = {}
    for metrics in results:
        for name, value in metrics.items():
            total[name] = total.get(name, 0.0) + value
    return total


def merge(results: list[dict[Any, Any]]) -> dict[Any, Any]:
    """Merges the ranks' dicts. If two have the same key, the higher rank wins."""
    return {key: value for result in results for key, value in result.items()}


def largest(results: list[Metrics]) -> Metrics:
    """Takes the maximum of each metric over the ranks that report it."""
    return {name: max(metrics[name] for metrics in results if name in metrics) for name in merge(results)}


@dataclass(frozen=True)
class Dispatch:
    """A batch is divided among the data-parallel ranks. Any other argument is divided among all ranks."""

    split: Split
    join: Join

    def arguments_of_ranks(self, arguments: Arguments, parallel: ParallelDims) -> list[Arguments]:
        if self.split is not by_tokens:
            return self.split(arguments, parallel.world_size)
        shares = self.split(arguments, parallel.data_parallel_size)
        return [shares[parallel.data_parallel_rank(rank)] for rank in range(parallel.world_size)]


def dispatch(split: Split = to_all, join: Join = first) -> Callable[[Method], Method]:
    """Marks a method as callable through a worker group, with how to split its arguments and join its results.

    The method belongs to the worker, or to one of the objects in its `parts`.
    A plain method runs on the worker's device thread. A coroutine runs on its event loop, and must not block. An async
    generator is called with `WorkerGroup.stream`, which yields items as they arrive and does not join them.
    """

    def mark(method: Method) -> Method:
        method.dispatch = Dispatch(split, join)  # type: ignore[attr-defined]
        return method

    return mark
