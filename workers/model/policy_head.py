"""Log-probs and entropy from hidden states, with a backward pass that needs the output layer's numbers alone."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workers.model.head import LogitTransform

CPU_BLOCK_LOGITS = 2**19


@dataclass(frozen=True)
class _Softmax:
    """`raw` is [tokens, vocabulary], from the output layer. All other tensors are [tokens, 1]."""

    transform: LogitTransform
    temperature: float

    def forward(self, raw: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The labels' log-probs, the entropy, and the log of the softmax's denominator."""
        scaled = self._scaled(self.transform(raw))
        shifted = scaled - (peak := scaled.amax(1, keepdim=True))
        weights = shifted.exp()
        total = weights.sum(1, keepdim=True)
        entropy = total.log() - weights.mul_(shifted).sum(1, keepdim=True) / total
        return shifted.gather(1, labels) - total.log(), entropy, peak + total.log()

    def backward(
        self,
        raw: Tensor,
        labels: Tensor,
        entropy: Tensor,
        log_total: Tensor,
        of_logprobs: Tensor,
        of_entropy: Tensor | None = None,
    ) -> None:
        """Overwrites `raw` with its gradient, given the gradients of the log-probs and of the entropy."""
        logits = self.transform(raw)
        logprobs = self._scaled(logits) - log_total
        pull = of_logprobs if of_entropy is None else of_logprobs + of_entropy * (logprobs + entropy)
        gradient = logprobs.exp_().mul_(-pull)
        if torch.compiler.is_compiling():  # a scatter would cut the one kernel in two, with float32 logits between
            gradient += torch.where(torch.arange(raw.shape[1], device=raw.device) == labels, of_logprobs, 0)
        else:
            gradient.scatter_add_(1, labels, of_logprobs)
        raw.copy_(self.transform.backward(logits, self._scaled(gradient)))

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.temperature == 1 else values / self.temperature


class PolicyHead:
    """Log-probs and entropy at the sampling temperature, a chunk of tokens at a time."""

    def __init__(
        self, transform: LogitTransform, temperature: float, chunk_logits: int, compiled: bool = False
    ) -> None:
        self._transform, self._chunk_logits, softmax = transform, chunk_logits, _Softmax(transform, temperature)
        self._passes = [torch.compile(f, dynamic=True) if compiled else f for f in (softmax.forward, softmax.backward)]

    def __call__(self, layer: nn.Linear, hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """From `hidden` [tokens, hidden] and `labels` [tokens] to log-probs and entropy, each [tokens]."""

        def score(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            return _Score.apply(self._transform.project(layer, hidden), labels[:, None], *self._passes)

        size = max(self._chunk_logits // layer.out_features, 1)
        # The short chunk goes first. The last is kept, not recomputed: the backward pass begins with it.
        bounds = list(range((len(labels) - 1) % size + 1, len(labels), size))
        *early, last = zip(hidden.tensor_split(bounds), labels.tensor_split(bounds), strict=True)
        chunks = [*(checkpoint(score, *chunk, use_reentrant=False) for chunk in early), score(*last)]
        logprobs, entropy = (torch.cat([part[:, 0] for part in parts]) for parts in zip(*chunks, strict=True))
        return logprobs, entropy


class _Score(torch.autograd.Function):
    """Runs `_Softmax`'s passes. Autograd's own would keep float32 logits, and make three more tensors of that size."""

    @staticmethod
    def forward(ctx: Any, raw: Tensor, labels: Tensor, forward: Any, backward: Any) -> tuple[Tensor, Tensor]:
        """From `raw` [tokens, vocabulary] and `labels` [tokens, 1] to log-probs and entropy, each [tokens, 1]."""
        blocks = [forward(*block) for block in _blocks(raw, [labels])]
        logprobs, entropy, log_total = map(torch.cat, zip(*blocks, strict=True))
        ctx.save_for_backward(raw, labels, entropy, log_total)
        ctx.set_materialize_grads(False)  # a loss with no entropy term then pays for none
        ctx.overwrite = backward
        return logprobs, entropy

    @staticmethod
    def backward(ctx: Any, of_logprobs: Tensor | None, of_entropy: Tensor | None) -> tuple[Tensor, None, None, None]:
        raw, labels, entropy, log_total = ctx.saved_tensors
        gradients = [torch.zeros_like(entropy) if of_logprobs is None else of_logprobs]
        gradients += [] if of_entropy is None else [of_entropy]
        for block in _blocks(raw, [labels, entropy, log_total, *gradients]):
            ctx.overwrite(*block)
        return raw.detach(), None, None, None


def _blocks(raw: Tensor, columns: Iterable[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """On a CPU, few enough rows of `raw` [tokens, vocabulary] and `columns` [tokens, 1] to stay in its cache."""
    rows = max(CPU_BLOCK_LOGITS // raw.shape[1] if raw.is_cpu else len(raw), 1)
    return zip(*(tensor.detach().split(rows) for tensor in (raw, *columns)), strict=True)
