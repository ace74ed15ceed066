"""Lets a rank whose pass has failed finish that pass's collectives, so that the others are not left waiting."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch.distributed.fsdp._fully_shard import _fsdp_collectives

_COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")


class Collectives:
    """Replaces `torch.distributed` inside FSDP. It counts collectives, and skips the first `skip` of them.

    Every pass issues the same collectives in the same order. So after a failure, a tiny dummy pass that skips those
    already issued sends exactly the remaining ones. The values that it sends are meaningless.
    """

    def __init__(self, skip: int) -> None:
        self.made = 0
        self._skip = skip

    def __getattr__(self, name: str) -> Any:
        real = getattr(dist, name)
        if not name.startswith(_COLLECTIVES):
            return real

        def counted(*arguments: Any, **options: Any) -> Any:
            work = real(*arguments, **options) if self.made >= self._skip else None
            self.made += 1
            return work

        return counted


@contextmanager
def counting_collectives(skip: int = 0) -> Iterator[Collectives]:
    with mock.patch.object(_fsdp_collectives, "dist", Collectives(skip)) as collectives:
        yield collectives
