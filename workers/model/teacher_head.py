"""A teacher's log-probs at temperature 1: of each sampled token, and of the tokens that it finds most likely."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from workers.model.head import LogitTransform
from workers.model.policy_head import CPU_BLOCK_LOGITS


@dataclass(frozen=True)
class TeacherHead:
    transform: LogitTransform
    chunk_logits: int
    top_k: int
    student_width: int  # of its output layer. The teacher's may be padded to another width
    # Both are empty unless the two models end their answers with different tokens. All of these then count as one
    # token, under the student's first id.
    student_stop_ids: tuple[int, ...] = ()
    own_stop_ids: tuple[int, ...] = ()

    def __call__(self, layer: nn.Linear, hidden: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """Takes `hidden` [tokens, hidden] and `labels` [tokens].

        Returns the labels' log-probs [tokens], and the ids and log-probs of the top tokens, each [tokens, k]. A top
        token that the student lacks has the id 0 and a log-prob of minus infinity.
        """
        chunk_tokens = max(self.chunk_logits // layer.out_features, 1)
        block_tokens = max(CPU_BLOCK_LOGITS // layer.out_features, 1) if hidden.is_cpu else chunk_tokens
        results: list[tuple[Tensor, Tensor, Tensor]] = []
        for chunk, chunk_labels in zip(hidden.split(chunk_tokens), labels.split(chunk_tokens), strict=True):
            raw = self.transform.project(layer, chunk)
            results += map(self._score, raw.split(block_tokens), chunk_labels.split(block_tokens))
        return tuple(map(torch.cat, zip(*results, strict=True)))

    def _score(self, raw: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`raw` is the output layer's result [tokens, vocabulary], and `labels` is [tokens]."""
        logprobs = self.transform(raw).log_softmax(1)
        sampled = logprobs.gather(1, labels[:, None])[:, 0]
        if self.student_stop_ids:
            stops = labels.new_tensor(sorted({*self.student_stop_ids, *self.own_stop_ids}))
            each_stop = logprobs.index_select(1, stops)
            any_stop = each_stop.logsumexp(1)
            # A stop token of the teacher's alone does not end the student's answer, so it must not be reinforced. It
            # gets the log-prob of the least likely stop token, which unlike minus infinity keeps the loss finite.
            sampled = torch.where(torch.isin(labels, stops), each_stop.amin(1), sampled)
            sampled = torch.where(torch.isin(labels, labels.new_tensor(self.student_stop_ids)), any_stop, sampled)
            logprobs.index_fill_(1, stops, -math.inf)
            logprobs[:, self.student_stop_ids[0]] = any_stop
        top_logprobs, top_ids = logprobs.topk(min(self.top_k, logprobs.shape[1]), dim=1)
        is_unknown = top_ids >= self.student_width
        missing = (0, self.top_k - top_ids.shape[1])  # so that all teachers' results have one width
        return (
            sampled,
            nn.functional.pad(top_ids.masked_fill(is_unknown, 0).int(), missing),
            nn.functional.pad(top_logprobs.masked_fill(is_unknown, -math.inf), missing, value=-math.inf),
        )
