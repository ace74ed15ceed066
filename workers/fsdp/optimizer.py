"""AdamW on the float32 shards, with clipping and a guard against gradients that are not finite."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from rlcore.settings.schema.roles import OptimSettings
from workers.memory.offload import Offloader
from workers.weight_sync.buckets import in_buckets

MOMENTS = ("exp_avg", "exp_avg_sq")
PIECE_BYTES = 2**28  # when streaming, the unsharded size of the parameters whose state is on the device at once


class ShardedOptimizer:
    """AdamW with gradient clipping, and optional offloading of its state.

    With `offloads`, Adam's moments are onloaded for a step, and stay on the device until `offload` is called. With
    `streams` too, they are onloaded and offloaded one piece at a time during the step.
    """

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        settings: OptimSettings,
        grad_clip: float,
        offloads: bool = False,
        streams: bool = False,
    ) -> None:
        self._parameters = list(parameters)
        self._grad_clip = grad_clip
        self._offloads = offloads
        self._streams = streams
        self.adamw = torch.optim.AdamW(
            self._parameters, betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )
        pieces = in_buckets((("", p) for p in self._parameters), PIECE_BYTES if streams else math.inf)
        self._pieces = [([parameter for _, parameter in piece], Offloader()) for piece in pieces]
        self._offloader_of = {id(parameter): moments for piece, moments in self._pieces for parameter in piece}

    def step(self, learning_rate: float) -> float:
        """Applies and clears the gradient, and returns its norm before clipping. A non-finite norm skips the update."""
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        assert isinstance(norm, DTensor)
        value = float(norm.full_tensor())
        if math.isfinite(value):
            if value > self._grad_clip:
                nn.utils.clip_grads_with_norm_(self._parameters, self._grad_clip, norm)
            self._step_in_pieces(learning_rate)
        self.adamw.zero_grad()
        return value

    def offload(self) -> None:
        for _, moments in self._pieces:
            moments.offload()

    def state_on_cpu(self, parameter: nn.Parameter, key: str) -> Tensor:
        """Copies one entry of Adam's state for `parameter` [any shape]: a moment, sharded like it, or "step"."""
        value = self.adamw.state[parameter][key]
        with self._offloader_of[id(parameter)].reading(value):
            return value.to("cpu", copy=True)

    @contextmanager
    def loading_state(self, parameter: nn.Parameter) -> Iterator[dict[str, Tensor]]:
        """Yields new Adam state for `parameter` [any shape] on the device, for the caller to fill before any step.

        An optimizer that offloads moves it to the host on exit. The rates and betas stay those of the settings.
        """
        state = {name: torch.zeros_like(parameter) for name in MOMENTS}
        state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        yield state
        self.adamw.state[parameter] = state
        moments = self._offloader_of[id(parameter)]
        self._register_for_offload([parameter], moments)
        moments.offload()

    def _step_in_pieces(self, learning_rate: float) -> None:
        group = self.adamw.param_groups[0]
        try:
            for parameters, moments in self._pieces:
                moments.onload()
                group.update(params=parameters, lr=learning_rate)
                self.adamw.step()
                self._register_for_offload(parameters, moments)  # AdamW makes a parameter's moments at its first step
                if self._streams:
                    moments.offload()
        finally:
            group["params"] = self._parameters

    def _register_for_offload(self, parameters: list[Tensor], moments: Offloader) -> None:
        if self._offloads:
            states = [self.adamw.state[parameter] for parameter in parameters if parameter in self.adamw.state]
            moments.add((state[name] for state in states for name in MOMENTS), changing=True)
