"""FSDP's roots: each runs a model on a micro-batch. A head runs inside, where the output layer is gathered."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from rlcore.batching.batch import Batch
from rlcore.batching.packing import pack
from rlcore.batching.partition import split_by_budget, split_padded
from rlcore.errors import UserError
from workers.model.attention import route_attention
from workers.model.head import run_body
from workers.model.packed_attention import PackedAttention

# From the output layer, its input [tokens, hidden] and the next tokens [tokens] to outputs, each [tokens].
Head = Callable[[nn.Linear, Tensor, Tensor], tuple[Tensor, ...]]


class TokenScorer(nn.Module):
    """Scores each response token from the tokens before it."""

    def __init__(self, model: PreTrainedModel, head: Head, packs: bool) -> None:
        super().__init__()
        self.model, self.head, self.takes_several = model, head, packs
        self.last_pass_tokens = 0  # with each shared prefix counted once
        self.split = split_by_budget
        if packs:
            route_attention(model)

    def forward(self, batch: Batch, device: torch.device) -> tuple[Tensor, ...]:
        if len(batch) > 1 and not self.takes_several:
            raise UserError("This model runs one sequence at a time, so it cannot train on an episode of several rows.")
        packed = pack(batch)
        self.last_pass_tokens = len(packed.token_ids)
        layout = {}
        if self.takes_several:
            positions = packed.positions.to(device)[None]
            layout = {"position_ids": positions, "attend": PackedAttention(packed.segments, device)}
        token_ids, predictors, labels, copies = (
            tensor.to(device) for tensor in (packed.token_ids, *_distinct(packed.predictors, packed.labels))
        )
        hidden, _ = run_body(self.model, token_ids, use_cache=False, **layout)
        outputs = self.head(self.model.get_output_embeddings(), hidden.index_select(0, predictors), labels)
        return tuple(output.index_select(0, copies) for output in outputs)


class SequenceScorer(nn.Module):
    """Scores each row as a whole, with a classifier's own attention and pooling, so an encoder works too."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model, self._padding = model, model.config.get_text_config().pad_token_id
        self.takes_several = self._padding is not None  # transformers finds a row's end by that token
        self.last_pass_tokens = 0  # with the padding
        self.split = split_padded

    def forward(self, batch: Batch, device: torch.device) -> tuple[Tensor, ...]:
        """The last label's logit: [rows]."""
        lengths = batch.offsets.diff()
        token_ids = pad_sequence(list(batch.token_ids.split(lengths.tolist())), True, self._padding or 0)
        self.last_pass_tokens = token_ids.numel()
        real = torch.arange(token_ids.shape[1]) < lengths[:, None]
        logits = self.model(input_ids=token_ids.to(device), attention_mask=real.long().to(device)).logits
        return (logits[:, -1].float(),)


def _distinct(predictors: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Responses that begin alike repeat pairs of `predictors` and `labels`, each [response tokens].

    Returns the two for each pair once, and which pair each token has: [response tokens].
    """
    base = 2**31  # above any token id
    pairs, copies = (predictors * base + labels).unique(return_inverse=True)
    return pairs // base, pairs % base, copies
