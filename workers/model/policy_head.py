"""Log-probs and entropy from hidden states, without keeping the logits of a whole batch."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlcore.batching.replay import ReplayMasks
from workers.model.head import LogitTransform

# On a CPU the softmax takes this many logits at a time. Its float32 temporaries would otherwise raise a worker's
# peak memory by over 0.5 GiB, which the allocator never returns.
CPU_BLOCK_LOGITS = 2**19
_EAGER_CHUNKS = 8  # for one chunk of the compiled softmax, which keeps no float32 copies of the logits


@dataclass(frozen=True)
class _Softmax:
    """The forward and backward pass from the output layer's result to log-probs and entropy.

    `raw` is that result, and `kept` and `penalised` are the masks of `ReplayMasks`, each [tokens, vocabulary].
    `labels`, their log-probs and the gradient of those are [tokens, k]. All other tensors are [tokens, 1].
    """

    transform: LogitTransform
    temperature: float

    def forward(
        self, raw: Tensor, labels: Tensor, kept: Tensor | None, penalised: Tensor | None, penalty: float
    ) -> tuple[Tensor, ...]:
        """Returns the labels' log-probs, the entropy, and the log of the softmax's denominator.

        With a mask, two more follow for the sampled distribution: the first label's log-prob, and that logarithm.
        """
        scaled = self._scaled(self.transform(raw))
        peak = scaled.amax(1, keepdim=True)
        shifted = scaled - peak
        weights = shifted.exp()
        total = weights.sum(1, keepdim=True)
        entropy = total.log() - weights.mul_(shifted).sum(1, keepdim=True) / total
        results = (shifted.gather(1, labels) - total.log(), entropy, peak + total.log())
        if kept is None and penalised is None:
            return results
        del shifted, weights
        replayed, _ = _as_sampled(scaled, kept, penalised, penalty)
        log_total = replayed.logsumexp(1, keepdim=True)
        return (*results, replayed.gather(1, labels[:, :1]) - log_total, log_total)

    def backward(
        self,
        raw: Tensor,
        labels: Tensor,
        kept: Tensor | None,
        penalised: Tensor | None,
        entropy: Tensor,
        log_total: Tensor,
        replayed_log_total: Tensor | None,
        logprobs_grad: Tensor,
        entropy_grad: Tensor | None,
        replayed_grad: Tensor | None,
        penalty: float,
    ) -> None:
        """Overwrites `raw` with its gradient, given the gradients of the log-probs and of the entropy."""
        logits = self.transform(raw)
        scaled = self._scaled(logits)
        logprobs = scaled - log_total
        coefficient = logprobs_grad.sum(1, keepdim=True)
        if entropy_grad is not None:
            coefficient = coefficient + entropy_grad * (logprobs + entropy)
        gradient = _add_at_labels(logprobs.exp_().mul_(-coefficient), labels, logprobs_grad)
        if replayed_grad is not None and replayed_log_total is not None:
            replayed, factors = _as_sampled(scaled, kept, penalised, penalty)
            own = (replayed - replayed_log_total).exp_().mul_(-replayed_grad)
            own = _add_at_labels(own, labels[:, :1], replayed_grad)
            gradient += own if factors is None else own.mul_(factors)
        del scaled
        raw.copy_(self.transform.backward(logits, self._scaled(gradient)))

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.temperature == 1 else values / self.temperature


def _as_sampled(
    logits: Tensor, kept: Tensor | None, penalised: Tensor | None, penalty: float
) -> tuple[Tensor, Tensor | None]:
    """Penalises and truncates `logits`. Also returns the penalty's factors, if any. All are [tokens, vocabulary]."""
    factors = None
    if penalised is not None:
        factors = torch.where(logits < 0, penalty, 1 / penalty).masked_fill_(~penalised, 1)
        logits = logits * factors
    return logits if kept is None else torch.where(kept, logits, -math.inf), factors


def _add_at_labels(gradient: Tensor, labels: Tensor, values: Tensor) -> Tensor:
    """Adds `values` to `gradient` [tokens, vocabulary] at `labels`, in place. Both are [tokens, k]."""
    if torch.compiler.is_compiling() and labels.shape[1] == 1:
        # A scatter would split the fused kernel in two, with float32 logits stored in between.
        return gradient.add_(torch.where(torch.arange(gradient.shape[1], device=gradient.device) == labels, values, 0))
    return gradient.scatter_add_(1, labels, values)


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

    def __call__(
        self, layer: nn.Linear, hidden: Tensor, labels: Tensor, replay: ReplayMasks | None = None
    ) -> tuple[Tensor, ...]:
        """From `hidden` [tokens, hidden] and `labels` [tokens] to log-probs and entropy, each [tokens].

        If `labels` is [tokens, 1 + k], a third output has the log-probs of the further labels: [tokens, k]. All these
        are over the whole vocabulary. With `replay`, a last output has the log-probs as sampled: [tokens].
        """
        labels = labels[:, None] if labels.dim() == 1 else labels
        penalty = replay.penalty if replay else 1.0

        def score(hidden: Tensor, labels: Tensor, start: int) -> tuple[Tensor, ...]:
            raw = self._transform.project(layer, hidden)
            kept, penalised = _masks(replay, start, labels[:, :1], raw.shape[1])
            return _Score.apply(raw, labels, kept, penalised, penalty, self._forward, self._backward)

        chunk_tokens = self._chunk_tokens(layer, replay)
        # The backward pass begins with the last chunk, so that one is kept and the others are recomputed. Putting
        # the short chunk first makes the kept one a full one.
        first_chunk_tokens = (len(labels) - 1) % chunk_tokens + 1
        bounds = list(range(first_chunk_tokens, len(labels), chunk_tokens))
        *earlier_chunks, last_chunk = zip(
            hidden.tensor_split(bounds), labels.tensor_split(bounds), [0, *bounds], strict=True
        )
        results = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier_chunks]
        results.append(score(*last_chunk))
        logprobs, entropy, *replayed = map(torch.cat, zip(*results, strict=True))
        further = [logprobs[:, 1:]] if labels.shape[1] > 1 else []
        return (logprobs[:, 0], entropy[:, 0], *further, *(column[:, 0] for column in replayed))

    @torch.no_grad()
    def with_squares(
        self, layer: nn.Linear, hidden: Tensor, labels: Tensor, replay: ReplayMasks | None = None
    ) -> tuple[Tensor, ...]:
        """Like a call with `labels` [tokens], but gives the sum of all squared probabilities in place of the entropy.

        With `replay` they are the probabilities as sampled. This is not compiled, so it takes smaller chunks.
        """
        chunk_tokens = max(self._chunk_tokens(layer, replay) // _EAGER_CHUNKS, 1)
        results = []
        for start in range(0, len(labels), chunk_tokens):
            chunk_labels = labels[start : start + chunk_tokens, None]
            chunk = self._transform.project(layer, hidden[start : start + chunk_tokens])
            masks = _masks(replay, start, chunk_labels, chunk.shape[1])
            for raw, own_labels, kept, penalised in _blocks(chunk, [chunk_labels, *masks]):
                scaled = self._transform(raw) / self._temperature
                logprobs = scaled.log_softmax(1)
                whole = logprobs.gather(1, own_labels)[:, 0]
                replayed = []
                if replay:
                    logprobs = _as_sampled(scaled, kept, penalised, replay.penalty)[0].log_softmax(1)
                    replayed = [logprobs.gather(1, own_labels)[:, 0]]
                results.append((whole, logprobs.mul_(2).exp_().sum(1), *replayed))
        return tuple(map(torch.cat, zip(*results, strict=True)))

    def _chunk_tokens(self, layer: nn.Linear, replay: ReplayMasks | None) -> int:
        """A replay's masks and second softmax take up to as much memory again, so its chunks are half as large."""
        return max(self._chunk_logits // layer.out_features // (2 if replay else 1), 1)


def _masks(
    replay: ReplayMasks | None, start: int, labels: Tensor, vocabulary: int
) -> tuple[Tensor | None, Tensor | None]:
    """The kept and the penalised tokens of the chunk that begins at `start` and has `labels` [tokens, 1]."""
    if replay is None:
        return None, None
    end = start + len(labels)
    return replay.kept(start, end, labels, vocabulary), replay.penalised(start, end, vocabulary)


class _Score(torch.autograd.Function):
    """Connects `_Softmax` to autograd, which would otherwise keep float32 logits and three more such tensors."""

    @staticmethod
    def forward(
        ctx: Any,
        raw: Tensor,
        labels: Tensor,
        kept: Tensor | None,
        penalised: Tensor | None,
        penalty: float,
        forward: Any,
        backward: Any,
    ) -> tuple[Tensor, ...]:
        """Returns log-probs [tokens, k], entropy [tokens, 1] and, with a mask, log-probs as sampled [tokens, 1]."""
        blocks = [forward(*block, penalty) for block in _blocks(raw, [labels, kept, penalised])]
        logprobs, entropy, log_total, *replayed = map(torch.cat, zip(*blocks, strict=True))
        ctx.save_for_backward(raw, labels, kept, penalised, entropy, log_total, replayed[1] if replayed else None)
        ctx.set_materialize_grads(False)  # A loss with no entropy term then skips the entropy's gradient.
        ctx.overwrite_with_gradient = backward
        ctx.penalty = penalty
        return (logprobs, entropy, *replayed[:1])

    @staticmethod
    def backward(
        ctx: Any, logprobs_grad: Tensor | None, entropy_grad: Tensor | None, replayed_grad: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        raw, labels, *saved = ctx.saved_tensors
        if logprobs_grad is None:
            logprobs_grad = torch.zeros(labels.shape, device=raw.device)
        for block in _blocks(raw, [labels, *saved, logprobs_grad, entropy_grad, replayed_grad]):
            ctx.overwrite_with_gradient(*block, ctx.penalty)
        return (raw.detach(), *[None] * 6)


def _blocks(raw: Tensor, columns: Iterable[Tensor | None]) -> Iterator[tuple[Any, ...]]:
    """Splits `raw` [tokens, vocabulary] and `columns` [tokens, any] into blocks of rows. A GPU gets a single block."""
    rows = max(CPU_BLOCK_LOGITS // raw.shape[1] if raw.is_cpu else len(raw), 1)
    tensors = [raw, *columns]
    for start in range(0, len(raw), rows):
        yield tuple(None if tensor is None else tensor.detach()[start : start + rows] for tensor in tensors)
