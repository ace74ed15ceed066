"""Lets a rank whose pass has failed finish that pass's collectives, so that the others are not left waiting.

Every pass with a gradient issues the same collectives in the same order, whatever its tokens. So after a failure, a
pass of two tokens that skips those already issued sends exactly the remaining ones.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from rlcore.errors import UserError


class CollectiveLog:
    """Notes which collectives of the current pass this rank has issued, and can skip them when the pass is repeated.

    The shards' all-gathers and reduce-scatters go through FSDP's custom communication objects, and are counted in
    order. The replicas' all-reduce has no such object. FSDP calls a hook after each unit's, and can leave a unit's out.
    """

    def __init__(self) -> None:
        self.inside_collective = False  # stays true if one raises, since it may or may not have been sent
        self._issued = 0
        self._to_skip = 0
        self._all_reduced: list[nn.Module] = []

    def attach(self, root: nn.Module, has_replicas: bool) -> None:
        """Hooks into every FSDP unit of `root`. Call it once, after sharding."""
        for unit in root.modules():
            if isinstance(unit, FSDPModule):
                unit.set_custom_all_gather(_AllGather(self))
                unit.set_custom_reduce_scatter(_ReduceScatter(self))
                if has_replicas:
                    unit.set_all_reduce_hook(partial(self._note_all_reduce, unit))

    def start_pass(self) -> None:
        self.inside_collective = False
        self._issued = 0
        self._all_reduced = []

    @contextmanager
    def skipping_issued(self) -> Iterator[None]:
        """Wraps a pass that repeats the failed one. It issues only the collectives that the failed one had not."""
        self._to_skip = self._issued
        called: set[nn.Module] = set()

        def refuse_second_call(unit: nn.Module, _: object) -> None:
            # Such a unit may be all-reduced once for each call, and FSDP can only leave out all of those.
            if unit in called:
                raise UserError(
                    "The update ran out of memory. A model that runs a layer twice cannot recover from that when it "
                    "has replicas.\nLower ppo_max_token_len_per_gpu, or leave fsdp_size unset."
                )
            called.add(unit)

        try:
            with ExitStack() as hooks:
                for unit in dict.fromkeys(self._all_reduced):
                    hooks.enter_context(unit.register_forward_pre_hook(refuse_second_call))
                    assert isinstance(unit, FSDPModule)
                    unit.set_requires_all_reduce(False, recurse=False)
                yield
        finally:
            self._to_skip = 0

    def issue(self, collective: Callable[..., Any], output_tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        """Runs or skips an all-gather or a reduce-scatter, whose result goes to `output_tensor` [elements]."""
        if self._to_skip:
            self._to_skip -= 1
            output_tensor.zero_()  # uninitialised weights could be NaN, and send a router's indices out of range
            return None
        self.inside_collective = True
        work = collective(output_tensor, *arguments, **options)
        self.inside_collective = False
        self._issued += 1
        return work

    def _note_all_reduce(self, unit: nn.Module, _: Tensor) -> None:
        self._all_reduced.append(unit)


class _AllGather(DefaultAllGather):
    def __init__(self, log: CollectiveLog) -> None:
        self._log = log

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._log.issue(super().__call__, *arguments, **options)


class _ReduceScatter(DefaultReduceScatter):
    def __init__(self, log: CollectiveLog) -> None:
        self._log = log

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._log.issue(super().__call__, *arguments, **options)
