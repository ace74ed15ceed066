"""On-policy distillation: each token's divergence from a teacher, on the student's own samples.

The teacher's results reach the loss as columns of the batch:

- `teacher_logprobs` [tokens]: its log-prob of the sampled token.
- `teacher_top_ids` and `teacher_top_logprobs` [tokens, k]: its most likely tokens, if the loss needs them.
- `merges_stops` [tokens]: true if that teacher ends its answers with another token than the student does.

Such a teacher would give the student's stop token almost no probability, and the student would learn never to stop.
So all stop tokens then count as one token, which has their probabilities added up, on both sides.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from rlcore.algorithms.kl import kl_estimate
from rlcore.batching.batch import EXTRA_LABELS, Batch
from rlcore.settings.schema.distillation import DistillationLossSettings

_SMALLEST_TAIL = 1e-6  # in float32, a smaller remainder of a sum of probabilities is rounding error


@dataclass(frozen=True)
class Divergence:
    settings: DistillationLossSettings
    stop_ids: tuple[int, ...] = ()  # the student's, if any teacher has others

    def prepare(self, mini_batch: Batch) -> Batch:
        """Asks the student for its log-probs of its stop tokens, and then of the teacher's most likely tokens."""
        tokens = len(mini_batch.loss_mask)
        stops = torch.tensor(self.stop_ids, dtype=torch.int32)
        top_ids = mini_batch.columns.get("teacher_top_ids", stops.new_zeros(tokens, 0))
        labels = torch.cat([stops.expand(tokens, -1), top_ids], dim=1)
        if not labels.shape[1]:
            return mini_batch
        is_stop = torch.isin(mini_batch.response_ids, stops)
        return mini_batch.with_columns(**{EXTRA_LABELS: labels, "is_stop": is_stop})

    def token_losses(
        self, outputs: tuple[Tensor, ...], columns: Mapping[str, Tensor]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Returns each token's divergence [tokens], and metrics [tokens]. `outputs` are the student's."""
        settings = self.settings
        sampled, top = self._student_logprobs(outputs, columns)
        if settings.uses_top_k:
            teacher = columns["teacher_top_logprobs"]
            is_known = teacher.isfinite()
            metrics = {"student_mass": (top.detach().exp() * is_known).sum(1), "teacher_mass": teacher.exp().sum(1)}
            if settings.log_prob_min_clamp is not None:
                top = top.clamp(min=settings.log_prob_min_clamp)
                teacher = teacher.clamp(min=settings.log_prob_min_clamp)
            # The sum leaves out the other tokens, so it can fall below 0, which a divergence cannot.
            losses = _forward_kl(teacher, top, is_known).clamp(min=0)
        else:
            losses = kl_estimate(sampled, columns["teacher_logprobs"], settings.loss_mode)
            metrics = {"abs_loss": losses.detach().abs()}
        if settings.loss_max_clamp:
            losses = losses.clamp(-settings.loss_max_clamp, settings.loss_max_clamp)
        return losses, metrics

    def forward_kl(self, outputs: tuple[Tensor, ...], columns: Mapping[str, Tensor]) -> Tensor:
        """KL(teacher || student) at each token [tokens], with all but the teacher's top k counted as one token."""
        _, top = self._student_logprobs(outputs, columns)
        teacher = columns["teacher_top_logprobs"]
        is_known = teacher.isfinite()
        teacher_tail = (1 - teacher.exp().sum(1)).clamp(min=_SMALLEST_TAIL)
        student_tail = (1 - (top.exp() * is_known).sum(1)).clamp(min=_SMALLEST_TAIL)
        return _forward_kl(teacher, top, is_known) + teacher_tail * (teacher_tail / student_tail).log()

    def _student_logprobs(self, outputs: tuple[Tensor, ...], columns: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """The student's log-probs of the sampled token [tokens], and of the teacher's top tokens [tokens, k]."""
        sampled = outputs[0]
        extra = outputs[2] if EXTRA_LABELS in columns else sampled.new_zeros(len(sampled), 0)
        stops = len(self.stop_ids)
        top = extra[:, stops:]
        if stops:
            any_stop = extra[:, :stops].logsumexp(1)
            merges = columns["merges_stops"]
            sampled = torch.where(merges & columns["is_stop"], any_stop, sampled)
            top_is_stop = columns[EXTRA_LABELS][:, stops:] == self.stop_ids[0]  # the teacher's name for all of them
            top = torch.where(merges[:, None] & top_is_stop, any_stop[:, None], top)
        return sampled, top


@dataclass(frozen=True)
class HeldOutKL:
    """An `Objective` that only measures. Its metric is the sum of `Divergence.forward_kl` over the sampled tokens."""

    divergence: Divergence

    def prepare(self, mini_batch: Batch, seed: int) -> Batch:
        return self.divergence.prepare(mini_batch).with_columns(is_sampled=mini_batch.loss_mask)

    def __call__(self, outputs: tuple[Tensor, ...], columns: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        total = (self.divergence.forward_kl(outputs, columns) * columns["is_sampled"]).sum()
        return total, {"kl": total}


def _forward_kl(teacher: Tensor, student: Tensor, is_known: Tensor) -> Tensor:
    """Sums p_teacher (log p_teacher - log p_student) over the known entries, from [tokens, k] to [tokens]."""
    teacher = torch.where(is_known, teacher, 0)
    return (teacher.exp() * (teacher - student) * is_known).sum(1)
