"""Lets a rank whose pass has failed finish that pass's collectives, so that the others are not left waiting.

Which collectives a pass with a gradient issues, and their order, do not depend on its tokens. So after a failure, a
pass of two tokens that skips those already issued sends exactly the remaining ones.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from rlcore.errors import UserError


class CollectiveLog:
    """Notes which collectives of the current pass this rank has issued, and can skip them when the pass is repeated.

    The shards' all-gathers and reduce-scatters come here from `collectives.py`, and the all-to-alls from
    `sequence_parallel.py`. All are counted in order. The replicas' all-reduce cannot be intercepted.
    FSDP calls a hook after each unit's, and can leave a unit's out.
    """

    def __init__(self) -> None:
        self.inside_collective = False  # stays true if one raises, since it may or may not have been sent
        self._issued = 0
        self._to_skip = 0
        self._all_reduced: list[nn.Module] = []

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

    def issue(self, collective: Callable[[], Any], output_tensor: Tensor) -> Any:
        """Runs or skips a collective, whose result goes to `output_tensor` [any shape]."""
        if self._to_skip:
            self._to_skip -= 1
            output_tensor.zero_()  # uninitialised weights could be NaN, and send a router's indices out of range
            return None
        work = self.issue_uncounted(collective)
        self._issued += 1
        return work

    def issue_uncounted(self, collective: Callable[[], Any]) -> Any:
        """Runs a collective that not every pass has. The caller decides whether a repeated pass needs it."""
        self.inside_collective = True
        work = collective()
        self.inside_collective = False
        return work

    def note_all_reduce(self, unit: nn.Module, _: Tensor) -> None:
        self._all_reduced.append(unit)
