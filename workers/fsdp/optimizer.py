"""AdamW on the float32 shards, with clipping and a guard against gradients that are not finite."""

import math
from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from rlcore.settings.schema.roles import OptimSettings


class ShardedOptimizer:
    def __init__(self, parameters: Iterable[nn.Parameter], settings: OptimSettings, grad_clip: float) -> None:
        self._parameters, self._grad_clip = list(parameters), grad_clip
        self.adamw = torch.optim.AdamW(
            self._parameters, betas=settings.betas, weight_decay=settings.weight_decay, fused=True
        )

    def step(self, learning_rate: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing has changed."""
        norm = nn.utils.get_total_norm([p.grad for p in self._parameters if p.grad is not None])
        assert isinstance(norm, DTensor)
        value = float(norm.full_tensor())
        if math.isfinite(value):
            if value > self._grad_clip:
                nn.utils.clip_grads_with_norm_(self._parameters, self._grad_clip, norm)
            self.adamw.param_groups[0]["lr"] = learning_rate
            self.adamw.step()
        self.adamw.zero_grad()
        return value
