"""The root modules that FSDP wraps. Each runs a model on a micro-batch.

The head runs inside the root's forward pass, where the output layer's weights are gathered.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from rlcore.batching.batch import EXTRA_LABELS, Batch, spans
from rlcore.batching.packing import pack
from rlcore.batching.partition import split_by_budget, split_padded
from rlcore.batching.replay import ReplayMasks
from rlcore.errors import UserError
from workers.model.attention import route_attention
from workers.model.head import run_body
from workers.model.packed_attention import PackedAttention

# Takes the output layer, its input [tokens, hidden] and the next tokens [tokens]. Returns outputs, each [tokens]
# or [tokens, k]. The policy's head also takes further labels for each token, as [tokens, 1 + k], and `ReplayMasks`.
Head = Callable[..., tuple[Tensor, ...]]


class TokenScorer(nn.Module):
    """Scores each response token from the tokens before it.

    A model that cannot be packed gets one episode at a time. Its rows go in one padded batch, because every rank must
    make the same number of passes.
    """

    def __init__(self, model: PreTrainedModel, head: Head, packs: bool) -> None:
        super().__init__()
        self.model = model
        self.head = head
        self.takes_several = packs
        self.last_pass_tokens = 0  # with each shared prefix counted once, or with the padding
        self.split = split_by_budget
        if packs:
            route_attention(model)

    def forward(self, batch: Batch, device: torch.device) -> tuple[Tensor, ...]:
        """Returns the head's outputs, each [response tokens]."""
        attention_arguments = {}
        if self.takes_several:
            packed = pack(batch)
            token_ids, predictors, labels = packed.token_ids, packed.predictors, packed.labels
            positions = packed.positions.to(device)[None]
            attention_arguments = {"position_ids": positions, "attend": PackedAttention(packed.segments, device)}
        else:
            _check_padding_is_exact(self.model, batch)
            token_ids, predictors, labels = _pad(batch)
        self.last_pass_tokens = token_ids.numel()
        if EXTRA_LABELS in batch.columns:
            labels = torch.cat([labels[:, None], batch.columns[EXTRA_LABELS].long()], dim=1)
        replay = [ReplayMasks(batch, device)] if batch.replays else []
        if EXTRA_LABELS in batch.columns or replay:  # tokens with the same predictor and label may differ in these
            pairs = (predictors, labels, torch.arange(len(labels)))
        else:
            pairs = _unique_pairs(predictors, labels)
        token_ids, predictors, labels, pair_of_token = (tensor.to(device) for tensor in (token_ids, *pairs))
        hidden, _ = run_body(self.model, token_ids, use_cache=False, **attention_arguments)
        outputs = self.head(self.model.get_output_embeddings(), hidden.index_select(0, predictors), labels, *replay)
        return tuple(output.index_select(0, pair_of_token) for output in outputs)


class SequenceScorer(nn.Module):
    """Scores each row as a whole, with a classifier's own attention and pooling, so an encoder works too."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self._padding = model.config.get_text_config().pad_token_id
        self.takes_several = self._padding is not None  # transformers finds a row's end by that token
        self.last_pass_tokens = 0  # with the padding
        self.split = split_padded

    def forward(self, batch: Batch, device: torch.device) -> tuple[Tensor, ...]:
        """Returns the logit of the classifier's last label: [rows]."""
        lengths = batch.offsets.diff()
        rows = list(batch.token_ids.split(lengths.tolist()))
        token_ids = pad_sequence(rows, batch_first=True, padding_value=self._padding or 0)
        self.last_pass_tokens = token_ids.numel()
        attention_mask = torch.arange(token_ids.shape[1]) < lengths[:, None]
        logits = self.model(input_ids=token_ids.to(device), attention_mask=attention_mask.long().to(device)).logits
        return (logits[:, -1].float(),)


def _pad(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Pads the rows, less their last tokens, on the right, where a causal model needs no mask.

    Returns the token ids [rows, longest], the index among them of the token that predicts each label
    [response tokens], and the labels [response tokens].
    """
    rows = batch.token_ids.split(batch.offsets.diff().tolist())
    token_ids = pad_sequence([row[:-1] for row in rows], batch_first=True)
    row_starts = torch.arange(len(batch)) * token_ids.shape[1]
    predictors = spans(row_starts + batch.prompt_lengths - 1, batch.response_lengths)
    return token_ids, predictors, batch.response_ids


def _check_padding_is_exact(model: PreTrainedModel, batch: Batch) -> None:
    """LongRoPE picks its frequencies by the length of a pass, so padding a short row can change its result."""
    rope = getattr(model.config.get_text_config(decoder=True), "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return
    limit = rope["original_max_position_embeddings"]
    lengths = batch.offsets.diff() - 1
    if lengths.min() <= limit < lengths.max():
        raise UserError(
            f"This model changes its rotary frequencies beyond {limit} tokens, so it cannot train on an episode that "
            "has both a shorter and a longer row.\nUse a chat template that keeps the earlier turns as they are, or "
            f"keep data.max_prompt_length + data.max_response_length within {limit}."
        )


def _unique_pairs(predictors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Removes repeated pairs of `predictors` and `labels`, each [response tokens].

    Responses with a shared prefix repeat such pairs. Returns the unique predictors [pairs], their labels [pairs], and
    the index of each token's pair [response tokens].
    """
    base = 2**31  # above any token id
    pairs, pair_of_token = (predictors * base + labels).unique(return_inverse=True)
    return pairs // base, pairs % base, pair_of_token
