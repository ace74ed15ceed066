"""FSDP's all-gathers and reduce-scatters, through its custom communication objects.

These log each collective for `catch_up.py`, and can hold a gradient back until an update's last micro-batch.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from workers.fsdp.catch_up import CollectiveLog
from workers.memory.planning.sizes import Kept


@dataclass
class _Update:
    """The state of one call's micro-batches."""

    kept: Kept = Kept.NOTHING
    is_last_pass: bool = True
    is_catching_up: bool = False
    gathered: set[nn.Module] = field(default_factory=set)
    gradients: dict[nn.Module, Tensor] = field(default_factory=dict)  # each [a unit's trained elements] in float32
    reduced: set[nn.Module] = field(default_factory=set)


class Collectives:
    """Every pass of an update issues the same collectives, unless something is kept from one pass to the next.

    With kept weights, only the first pass has all-gathers. With a kept gradient, only the last has reduce-scatters.
    """

    def __init__(self) -> None:
        self.log = CollectiveLog()
        self.update = _Update()

    def attach(self, root: nn.Module, has_replicas: bool) -> None:
        """Hooks into every FSDP unit of `root`. Call it once, after sharding."""
        for unit in root.modules():
            if isinstance(unit, FSDPModule):
                unit.set_custom_all_gather(_AllGather(self, unit))
                unit.set_custom_reduce_scatter(_ReduceScatter(self, unit))
                if has_replicas:
                    unit.set_all_reduce_hook(partial(self.log.note_all_reduce, unit))

    @contextmanager
    def updating(self, kept: Kept) -> Iterator[None]:
        """Wraps an update's passes. Kept gradients are freed at its end, when no stream of FSDP's still reads them."""
        self.update = _Update(kept)
        try:
            yield
        finally:
            self.update = _Update()

    def start_catching_up(self) -> None:
        """From now on this rank keeps nothing, and still issues only what the ranks that keep something do."""
        self.update.is_catching_up = True
        self.update.gradients.clear()


class _AllGather(DefaultAllGather):
    def __init__(self, collectives: Collectives, unit: nn.Module) -> None:
        self._collectives = collectives
        self._unit = unit

    def __call__(self, output_tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        log = self._collectives.log
        update = self._collectives.update
        gather = partial(super().__call__, output_tensor, *arguments, **options)
        if not update.kept.weights:
            return log.issue(gather, output_tensor)
        if update.is_catching_up and self._unit in update.gathered:
            output_tensor.zero_()
            return None
        update.gathered.add(self._unit)
        return log.issue_uncounted(gather)


class _ReduceScatter(DefaultReduceScatter):
    """A kept gradient is added up here, where it is one float32 buffer whichever of the unit's parameters were used.

    FSDP's own `set_requires_gradient_sync` fails in bfloat16 on a parameter that only some passes use, such as an
    expert, and its reset after a failed pass leaves the sums in place.
    """

    def __init__(self, collectives: Collectives, unit: nn.Module) -> None:
        self._collectives = collectives
        self._unit = unit

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *arguments: Any, **options: Any) -> Any:
        update = self._collectives.update
        earlier = update.gradients.get(self._unit)
        if update.kept.gradient and not update.is_last_pass:
            if earlier is not None:
                earlier += input_tensor
            elif not update.is_catching_up:
                update.gradients[self._unit] = input_tensor
            output_tensor.zero_()
            return None
        if earlier is not None and self._unit not in update.reduced:  # a layer that runs twice is reduced twice
            input_tensor += earlier
            update.reduced.add(self._unit)
        reduce = partial(super().__call__, output_tensor, input_tensor, *arguments, **options)
        return self._collectives.log.issue(reduce, output_tensor)
