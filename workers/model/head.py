"""Splits a model at its output layer, so that logits are made only where and when they are needed."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from rlcore.errors import UserError
from workers.model.attention import Attend, attend_handle
from workers.model.float32_linear import float32_linear
from workers.model.recurrent.layers import Recur

_MASKED_LOGIT = -1e9  # with minus infinity, the entropy would be NaN


def run_body(
    model: PreTrainedModel,
    token_ids: Tensor,
    attend: Attend | None = None,
    recur: Recur | None = None,
    **arguments: Any,
) -> tuple[Tensor, Any]:
    """Runs `token_ids` [tokens] or [rows, length] up to the output layer.

    A routed model needs `attend`, and `recur` too if it is a hybrid.
    Returns the output layer's input [tokens, hidden], with any rows laid end to end, and the model's outputs.
    """
    if attend is not None:
        arguments["attend"] = attend_handle(attend)
    if recur is not None:
        arguments["recur"] = recur
    captured = []

    def capture_and_skip(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        captured.append(inputs[0])
        return inputs[0][:, :0]

    with model.get_output_embeddings().register_forward_pre_hook(capture_and_skip):
        outputs = model(input_ids=torch.atleast_2d(token_ids), **arguments)
    return captured[0].flatten(0, 1), outputs


@dataclass(frozen=True)
class LogitTransform:
    """What some models do after their output layer: `softcap * tanh(scale * x / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None
    float32_layer: bool = False
    masked_ids: tuple[int, ...] = ()  # tokens that the policy cannot sample, such as an image's placeholder

    def project(self, layer: nn.Linear, hidden: Tensor) -> Tensor:
        """Runs the output layer on `hidden` [tokens, hidden]: [tokens, vocabulary].

        The layer's hooks are skipped. FSDP's would communicate for each chunk, and ranks differ in their chunk counts.
        """
        widens = self.float32_layer and hidden.dtype != torch.float32
        raw = float32_linear(layer, hidden) if widens else layer.forward(hidden)
        for token in self.masked_ids:  # Autograd need not know, since a token of probability 0 gets no gradient.
            raw.detach()[:, token].fill_(_MASKED_LOGIT)
        return raw

    def __call__(self, raw: Tensor) -> Tensor:
        """From the output layer's [tokens, vocabulary] to logits in float32."""
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    def backward(self, logits: Tensor, gradient: Tensor) -> Tensor:
        """From the `gradient` of `logits` to that of the output layer's result. Each is [tokens, vocabulary]."""
        gradient = gradient if self.scale == 1 else gradient * self.scale
        return gradient if self.softcap is None else gradient * (1 - (logits / self.softcap) ** 2)

    @classmethod
    def measure(cls, model: PreTrainedModel) -> "LogitTransform":
        """Infers the scale and soft cap, by replacing the output layer's result with known values."""
        probes = torch.tensor([2.0**-12, 2.0**30, -40.0, 3.0, 25.0], device=model.device)[:, None]
        layer = model.get_output_embeddings()
        if isinstance(layer, nn.Linear):
            raw = probes.expand(-1, layer.out_features)
            with layer.register_forward_hook(lambda *_: raw[None].clone()):
                ids = torch.ones(1, len(probes), dtype=torch.long, device=model.device)
                logits = model(input_ids=ids, use_cache=False).logits[0].float()
            scale = float(logits[0, 0] / probes[0])
            largest = float(logits[1, 0])
            capped = largest < scale * float(probes[1]) / 2
            transform = cls(1.0 if abs(scale - 1) < 1e-6 else scale, largest if capped else None)
            if logits.shape == raw.shape and torch.allclose(transform(raw), logits, rtol=1e-4):
                return transform
        raise UserError(
            f"{type(model).__name__} does not make its logits with a linear layer, a scale and a soft cap, "
            "so they cannot be computed in chunks. Choose another model."
        )


def value_head(layer: nn.Linear, hidden: Tensor, _: Tensor) -> tuple[Tensor]:
    """From `hidden` [tokens, hidden] to values [tokens]."""
    bias = None if layer.bias is None else layer.bias.float()
    return (nn.functional.linear(hidden.float(), layer.weight.float(), bias).squeeze(1),)
