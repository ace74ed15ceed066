"""Log-probs and entropy from hidden states, without keeping the logits of a whole batch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from workers.model.head import LogitTransform

# On a CPU the softmax takes this many logits at a time. Its float32 temporaries would otherwise raise a worker's
# peak memory by over 0.5 GiB, which the allocator never returns.
CPU_BLOCK_LOGITS = 2**19
_EAGER_CHUNKS = 8  # for one chunk of the compiled softmax, which keeps no float32 copies of the logits


@dataclass(frozen=True)
class _Softmax:
    """The forward and backward pass from the output layer's result to log-probs and entropy.

    `raw` is that result, [tokens, vocabulary]. `labels`, their log-probs and the gradient of those are [tokens, k].
    All other tensors are [tokens, 1].
    """

    transform: LogitTransform
    temperature: float

    def forward(self, raw: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the labels' log-probs, the entropy, and the log of the softmax's denominator."""
        scaled = self._scaled(self.transform(raw))
        peak = scaled.amax(1, keepdim=True)
        shifted = scaled - peak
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
        logprobs_grad: Tensor,
        entropy_grad: Tensor | None = None,
    ) -> None:
        """Overwrites `raw` with its gradient, given the gradients of the log-probs and of the entropy."""
        logits = self.transform(raw)
        logprobs = self._scaled(logits) - log_total
        coefficient = logprobs_grad.sum(1, keepdim=True)
        if entropy_grad is not None:
            coefficient = coefficient + entropy_grad * (logprobs + entropy)
        gradient = logprobs.exp_().mul_(-coefficient)
        if torch.compiler.is_compiling() and labels.shape[1] == 1:
            # A scatter would split the fused kernel in two, with float32 logits stored in between.
            gradient += torch.where(torch.arange(raw.shape[1], device=raw.device) == labels, logprobs_grad, 0)
        else:
            gradient.scatter_add_(1, labels, logprobs_grad)
        raw.copy_(self.transform.backward(logits, self._scaled(gradient)))

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.temperature == 1 else values / self.temperature


class PolicyHead:
    """Log-probs and entropy at the sampling temperature, a chunk of tokens at a time."""

    def __init__(
        self, transform: LogitTransform, temperature: float, chunk_logits: int, compiled: bool = False
    ) -> None:
        self._transform = transform
        self._temperature = temperature
        self._chunk_logits = chunk_logits
        softmax = _Softmax(transform, temperature)
        self._forward = torch.compile(softmax.forward, dynamic=True) if compiled else softmax.forward
        self._backward = torch.compile(softmax.backward, dynamic=True) if compiled else softmax.backward

    def __call__(self, layer: nn.Linear, hidden: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """From `hidden` [tokens, hidden] and `labels` [tokens] to log-probs and entropy, each [tokens].

        If `labels` is [tokens, 1 + k], a third output has the log-probs of the further labels: [tokens, k].
        """
        labels = labels[:, None] if labels.dim() == 1 else labels

        def score(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
            raw = self._transform.project(layer, hidden)
            return _Score.apply(raw, labels, self._forward, self._backward)

        chunk_tokens = max(self._chunk_logits // layer.out_features, 1)
        # The backward pass begins with the last chunk, so that one is kept and the others are recomputed. Putting
        # the short chunk first makes the kept one a full one.
        first_chunk_tokens = (len(labels) - 1) % chunk_tokens + 1
        bounds = list(range(first_chunk_tokens, len(labels), chunk_tokens))
        *earlier_chunks, last_chunk = zip(hidden.tensor_split(bounds), labels.tensor_split(bounds), strict=True)
        results = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier_chunks]
        results.append(score(*last_chunk))
        logprobs = torch.cat([chunk_logprobs for chunk_logprobs, _ in results])
        entropy = torch.cat([chunk_entropy[:, 0] for _, chunk_entropy in results])
        return (logprobs[:, 0], entropy) if labels.shape[1] == 1 else (logprobs[:, 0], entropy, logprobs[:, 1:])

    @torch.no_grad()
    def with_squares(self, layer: nn.Linear, hidden: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """From `hidden` [tokens, hidden] and `labels` [tokens] to log-probs and the sum of all squared probabilities.

        Each is [tokens]. This is not compiled, so it takes smaller chunks.
        """
        chunk_tokens = max(self._chunk_logits // layer.out_features // _EAGER_CHUNKS, 1)
        results = []
        for chunk, chunk_labels in zip(hidden.split(chunk_tokens), labels.split(chunk_tokens), strict=True):
            for raw, own_labels in _blocks(self._transform.project(layer, chunk), [chunk_labels]):
                logprobs = (self._transform(raw) / self._temperature).log_softmax(1)
                results.append((logprobs.gather(1, own_labels[:, None])[:, 0], logprobs.mul_(2).exp_().sum(1)))
        return tuple(map(torch.cat, zip(*results, strict=True)))


class _Score(torch.autograd.Function):
    """Connects `_Softmax` to autograd, which would otherwise keep float32 logits and three more such tensors."""

    @staticmethod
    def forward(ctx: Any, raw: Tensor, labels: Tensor, forward: Any, backward: Any) -> tuple[Tensor, Tensor]:
        """From `raw` [tokens, vocabulary] and `labels` [tokens, k] to log-probs [tokens, k] and entropy [tokens, 1]."""
        blocks = [forward(*block) for block in _blocks(raw, [labels])]
        logprobs, entropy, log_total = map(torch.cat, zip(*blocks, strict=True))
        ctx.save_for_backward(raw, labels, entropy, log_total)
        ctx.set_materialize_grads(False)  # A loss with no entropy term then skips the entropy's gradient.
        ctx.overwrite_with_gradient = backward
        return logprobs, entropy

    @staticmethod
    def backward(
        ctx: Any, logprobs_grad: Tensor | None, entropy_grad: Tensor | None
    ) -> tuple[Tensor, None, None, None]:
        raw, labels, entropy, log_total = ctx.saved_tensors
        gradients = [entropy.new_zeros(labels.shape) if logprobs_grad is None else logprobs_grad]
        if entropy_grad is not None:
            gradients.append(entropy_grad)
        for block in _blocks(raw, [labels, entropy, log_total, *gradients]):
            ctx.overwrite_with_gradient(*block)
        return raw.detach(), None, None, None


def _blocks(raw: Tensor, columns: Iterable[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Splits `raw` [tokens, vocabulary] and `columns` [tokens, any] into blocks of rows. A GPU gets a single block."""
    rows = max(CPU_BLOCK_LOGITS // raw.shape[1] if raw.is_cpu else len(raw), 1)
    return zip(*(tensor.detach().split(rows) for tensor in (raw, *columns)), strict=True)
