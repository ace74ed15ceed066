"""Splits a model at its output layer, so that logits are made only where and when they are needed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from rlcore.errors import UserError

CPU_BLOCK_LOGITS = 2**20


def run_body(model: PreTrainedModel, token_ids: Tensor, **arguments: Any) -> tuple[Tensor, Any]:
    """Runs `token_ids` [tokens] up to the output layer. Returns its input [tokens, hidden] and the outputs."""
    seen = []

    def divert(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        seen.append(inputs[0])
        return inputs[0][:, :0]

    with model.get_output_embeddings().register_forward_pre_hook(divert):
        outputs = model(input_ids=token_ids[None], **arguments)
    return seen[0].squeeze(0), outputs


@dataclass(frozen=True)
class LogitTransform:
    """What some models do after their output layer: `softcap * tanh(scale * x / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None
    float32_layer: bool = False

    def project(self, layer: nn.Linear, hidden: Tensor) -> Tensor:
        """Runs the output layer on `hidden` [tokens, hidden]: [tokens, vocabulary]."""
        return _in_float32(layer, hidden) if self.float32_layer else layer(hidden)

    def __call__(self, raw: Tensor) -> Tensor:
        """From the output layer's [tokens, vocabulary] to logits in float32."""
        logits = raw.float() if self.scale == 1 else raw.float() * self.scale
        return logits if self.softcap is None else self.softcap * torch.tanh(logits / self.softcap)

    @classmethod
    def measure(cls, model: PreTrainedModel) -> "LogitTransform":
        """Puts known numbers in place of the output layer's, and sees what the model makes of them."""
        probes = torch.tensor([2.0**-12, 2.0**30, -40.0, 3.0, 25.0], device=model.device)[:, None]
        layer = model.get_output_embeddings()
        if isinstance(layer, nn.Linear):
            raw = probes.expand(-1, layer.out_features)
            with layer.register_forward_hook(lambda *_: raw[None].clone()):
                ids = torch.ones(1, len(probes), dtype=torch.long, device=model.device)
                logits = model(input_ids=ids, use_cache=False).logits[0].float()
            scale, largest = float(logits[0, 0] / probes[0]), float(logits[1, 0])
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
    return (_in_float32(layer, hidden).squeeze(1).clone(),)  # FSDP warns of an output that is a view


def _in_float32(layer: nn.Linear, hidden: Tensor) -> Tensor:
    return nn.functional.linear(
        hidden.float(), layer.weight.float(), None if layer.bias is None else layer.bias.float()
    )


class PolicyHead:
    """Log-probs and entropy at the sampling temperature, a chunk of tokens at a time."""

    def __init__(
        self,
        transform: LogitTransform,
        temperature: float,
        chunk_logits: int,
        entropy_gradient: bool = False,
        compiled: bool = False,
    ) -> None:
        self._transform, self._temperature = transform, temperature
        self._chunk_logits, self._entropy_gradient = chunk_logits, entropy_gradient
        self._pick: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] = (
            torch.compile(self._from_raw, dynamic=True) if compiled else self._from_raw
        )

    def __call__(self, layer: nn.Linear, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """From `hidden` [tokens, hidden] and `labels` [tokens] to log-probs and entropy, each [tokens]."""

        def score(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            raw = self._transform.project(layer, hidden)
            if not raw.is_cpu:
                return self._pick(raw, labels)
            # A block's float32 copies stay in the processor's cache. A whole chunk's would each take fresh pages.
            rows = max(CPU_BLOCK_LOGITS // layer.out_features, 1)
            blocks = zip(raw.split(rows), labels.split(rows), strict=True)
            return _joined([checkpoint(self._pick, *block, use_reentrant=False) for block in blocks])

        size = max(self._chunk_logits // layer.out_features, 1)
        # The short chunk goes first. The last is kept, not recomputed: the backward pass begins with it.
        bounds = list(range((len(labels) - 1) % size + 1, len(labels), size))
        *early, last = zip(hidden.tensor_split(bounds), labels.tensor_split(bounds), strict=True)
        return _joined([*(checkpoint(score, *chunk, use_reentrant=False) for chunk in early), score(*last)])

    def _from_raw(self, raw: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._transform(raw)
        logprobs = (logits if self._temperature == 1 else logits / self._temperature).log_softmax(-1)
        chosen = logprobs.gather(1, labels[:, None]).squeeze(1)
        if not self._entropy_gradient:
            logprobs = logprobs.detach()
        return chosen, -torch.linalg.vecdot(logprobs.exp(), logprobs)


def _joined(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    logprobs, entropy = zip(*parts, strict=True)
    return torch.cat(logprobs), torch.cat(entropy)
