"""The root modules that FSDP wraps. Each runs a model on a micro-batch.

The head runs inside the root's forward pass, where the output layer's weights are gathered.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from rlcore.batching.batch import EXTRA_LABELS, Batch, spans
from rlcore.batching.packing import PADDING, Packed, pack
from rlcore.batching.partition import split_by_budget, split_padded
from rlcore.batching.replay import ReplayMasks
from rlcore.errors import UserError
from workers.fsdp.sequence_parallel import RowSplit, SequenceGroup, SplitAttention
from workers.model.attention import route_attention
from workers.model.compiling import padded_token_count
from workers.model.head import run_body
from workers.model.images.encoder import ImageEncoder
from workers.model.images.layout import ImageLayout
from workers.model.loading import longrope_limit
from workers.model.packed_attention import PackedAttention
from workers.model.recurrent.layers import recurrent_layers
from workers.model.recurrent.packed import PackedRecurrence
from workers.model.vision import placeholder_ids

# Takes the output layer, its input [tokens, hidden] and the next tokens [tokens]. Returns outputs, each [tokens]
# or [tokens, k]. The policy's head also takes further labels for each token, as [tokens, 1 + k], and `ReplayMasks`.
Head = Callable[..., tuple[Tensor, ...]]


@dataclass(frozen=True)
class _Row:
    """A micro-batch as the model takes it, on the CPU. A token that several responses share is scored once."""

    token_ids: Tensor  # [tokens] if packed, and otherwise [rows, longest]
    packed: Packed | None
    predictors: Tensor  # [labels], the index of the token whose output predicts each label
    labels: Tensor  # [labels] or [labels, 1 + k]
    label_of_token: Tensor  # [response tokens]
    images: ImageLayout | None  # of `token_ids`, with any rows end to end


class TokenScorer(nn.Module):
    """Scores each response token from the tokens before it.

    A model that cannot be packed gets one episode at a time. Its rows go in one padded batch, because every rank must
    make the same number of passes.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        head: Head,
        packs: bool,
        compiled: bool = False,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """With `compiled`, a packed row is padded to one of a few sizes."""
        super().__init__()
        self.model = model
        self.head = head
        self.takes_several = packs
        self.is_hybrid = bool(recurrent_layers(model))
        self.last_pass_tokens = 0  # of this rank, with each shared prefix counted once, and with any padding
        self.split = split_by_budget
        self.sequence_group: SequenceGroup | None = None  # its ranks all get the same batch, and share the work
        self._compiled = compiled
        self._image_encoder = image_encoder
        self._placeholders = torch.tensor(placeholder_ids(model), dtype=torch.long)
        if packs:
            route_attention(model)

    def forward(self, batch: Batch, device: torch.device, in_place_of: Batch | None = None) -> tuple[Tensor, ...]:
        """Returns the head's outputs, each [response tokens].

        A rank that catches up names the batch that the rest of its sequence group is running, as `in_place_of`.
        """
        row = self._lay_out(batch)
        if self.sequence_group:
            real_split = None if in_place_of is None else self._split_of(self._lay_out(in_place_of))
            outputs = self._score_share(batch, row, self._split_of(row, real_split), device)
        else:
            outputs = self._score_whole(batch, row, device)
        label_of_token = row.label_of_token.to(device)
        return tuple(output.index_select(0, label_of_token) for output in outputs)

    def _lay_out(self, batch: Batch) -> _Row:
        packed = None
        if self.takes_several:
            packed = pack(batch)
            ranks = self.sequence_group.size if self.sequence_group else 1
            tokens_each = math.ceil(len(packed.token_ids) / ranks)
            packed = packed.padded(ranks * (padded_token_count(tokens_each) if self._compiled else tokens_each))
            sources, predictors = packed.sources, packed.predictors
        else:
            _check_padding_is_exact(self.model, batch)
            sources, predictors = _pad(batch)
        token_ids = batch.token_ids[sources].masked_fill(sources == PADDING, 0)
        # A placeholder in a response is never trained on, and its log-prob would be too low to compute with.
        labels = batch.response_ids
        labels = labels.masked_fill(torch.isin(labels, self._placeholders), 0)
        images = None
        if batch.images:
            assert self._image_encoder
            images = self._image_encoder.lay_out_batch(batch).select(sources.flatten())
        if EXTRA_LABELS in batch.columns:
            labels = torch.cat([labels[:, None], batch.columns[EXTRA_LABELS].long()], dim=1)
        if EXTRA_LABELS in batch.columns or batch.replays:  # tokens with one predictor and label may differ in these
            return _Row(token_ids, packed, predictors, labels, torch.arange(len(labels)), images)
        return _Row(token_ids, packed, *_unique_pairs(predictors, labels), images)

    def _split_of(self, row: _Row, in_place_of: RowSplit | None = None) -> RowSplit:
        assert self.sequence_group
        return RowSplit(self.sequence_group, len(row.token_ids), row.predictors, in_place_of)

    def _score_whole(self, batch: Batch, row: _Row, device: torch.device) -> tuple[Tensor, ...]:
        arguments = {}
        if row.packed:
            positions = row.packed.positions.to(device)[None]
            arguments = {"position_ids": positions, "attend": PackedAttention(row.packed.segments, device)}
            if self.is_hybrid:
                arguments["recur"] = PackedRecurrence(row.packed.segments, device)
        replay = [ReplayMasks(batch, device)] if batch.replays else []
        return self._score(row.token_ids, row.images, row.predictors, row.labels, replay, device, arguments)

    def _score_share(self, batch: Batch, row: _Row, split: RowSplit, device: torch.device) -> tuple[Tensor, ...]:
        """Runs this rank's tokens, and returns the outputs for the labels of all ranks."""
        assert row.packed
        arguments = {
            "position_ids": row.packed.positions[split.own_tokens].to(device)[None],
            "attend": SplitAttention(PackedAttention(row.packed.segments, device), split),
        }
        replay = [ReplayMasks(batch, device, split.own_labels)] if batch.replays else []
        token_ids = row.token_ids[split.own_tokens]
        images = row.images and row.images.select(torch.arange(len(row.token_ids))[split.own_tokens])
        outputs = self._score(
            token_ids, images, split.own_predictors, row.labels[split.own_labels], replay, device, arguments
        )
        return tuple(map(split.gather, outputs))

    def _score(
        self,
        token_ids: Tensor,
        images: ImageLayout | None,
        predictors: Tensor,
        labels: Tensor,
        replay: list[ReplayMasks],
        device: torch.device,
        model_arguments: dict[str, Any],
    ) -> tuple[Tensor, ...]:
        """The tensors are shaped as in `_Row`. Returns the head's outputs, each [labels]."""
        self.last_pass_tokens = token_ids.numel()
        token_ids, predictors, labels = (tensor.to(device) for tensor in (token_ids, predictors, labels))
        encoder = self._image_encoder
        if encoder and images:
            model_arguments = model_arguments | encoder.model_arguments(
                images, len(torch.atleast_2d(token_ids)), device
            )
        hidden, _ = run_body(self.model, token_ids, use_cache=False, **model_arguments)
        hidden = hidden.index_select(0, predictors)
        if encoder:
            hidden = encoder.with_tower_gradient(hidden)
        return self.head(self.model.get_output_embeddings(), hidden, labels, *replay)


class LastTokenScorer(TokenScorer):
    """Scores each row as a decoder's classifier does, but packed, so that several ranks can share a row."""

    def __init__(self, model: PreTrainedModel, packs: bool) -> None:
        """`model` is the language model, with the classifier's `score` layer as its output layer."""
        super().__init__(model, _last_label, packs)
        self._padding = model.config.get_text_config().pad_token_id

    def forward(self, batch: Batch, device: torch.device, in_place_of: Batch | None = None) -> tuple[Tensor, ...]:
        """Returns the logit of the classifier's last label: [rows]."""
        rows = [row.tolist() for row in batch.token_ids.split(batch.offsets.diff().tolist())]
        for row in rows:  # transformers reads the last token that is not padding
            while len(row) > 1 and row[-1] == self._padding:
                row.pop()
        return super().forward(Batch.from_rows(rows, [[0]] * len(rows), range(len(rows))), device)


def _last_label(layer: nn.Linear, hidden: Tensor, _: Tensor) -> tuple[Tensor]:
    """From `hidden` [rows, hidden] to scores [rows]."""
    return (layer.forward(hidden)[:, -1].float(),)


class SequenceScorer(nn.Module):
    """Scores each row as a whole, with a classifier's own attention and pooling, so an encoder works too."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self._padding = model.config.get_text_config().pad_token_id
        self.takes_several = self._padding is not None  # transformers finds a row's end by that token
        self.last_pass_tokens = 0  # with the padding
        self.split = split_padded

    def forward(self, batch: Batch, device: torch.device, in_place_of: Batch | None = None) -> tuple[Tensor, ...]:
        """Returns the logit of the classifier's last label: [rows]."""
        lengths = batch.offsets.diff()
        rows = list(batch.token_ids.split(lengths.tolist()))
        token_ids = pad_sequence(rows, batch_first=True, padding_value=self._padding or 0)
        self.last_pass_tokens = token_ids.numel()
        attention_mask = torch.arange(token_ids.shape[1]) < lengths[:, None]
        logits = self.model(input_ids=token_ids.to(device), attention_mask=attention_mask.long().to(device)).logits
        return (logits[:, -1].float(),)


def _pad(batch: Batch) -> tuple[Tensor, Tensor]:
    """Pads the rows, less their last tokens, on the right, where a causal model needs no mask.

    Returns each token's index in the batch, or `PADDING` [rows, longest], and the index among them of the token that
    predicts each label [response tokens].
    """
    rows = torch.arange(len(batch.token_ids)).split(batch.offsets.diff().tolist())
    sources = pad_sequence([row[:-1] for row in rows], batch_first=True, padding_value=PADDING)
    row_starts = torch.arange(len(batch)) * sources.shape[1]
    predictors = spans(row_starts + batch.prompt_lengths - 1, batch.response_lengths)
    return sources, predictors


def _check_padding_is_exact(model: PreTrainedModel, batch: Batch) -> None:
    """LongRoPE picks its frequencies by the length of a pass, so padding a short row can change its result."""
    limit = longrope_limit(model)
    if limit is None:
        return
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
