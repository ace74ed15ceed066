"""The bytes that a model's layers hold for each token.

The counts are for eager PyTorch. Compiled layers keep less, and a token budget may grow into the difference.
"""

from dataclasses import dataclass

from workers.fsdp.sequence_parallel import kv_copies
from workers.memory.planning.shapes import ModelShape
from workers.model.packed_attention import MOST_KEYS_KEPT
from workers.model.plain_attention import QUERY_BLOCK

FLOAT32 = 4


@dataclass(frozen=True)
class Activations:
    shape: ModelShape
    width: int  # bytes of a number in the compute type
    longest_sequence: int
    group_size: int  # responses that share a prompt, each of which gets a copy of its keys
    on_gpu: bool
    sequence_parallel_size: int = 1  # the counts are then for each of a rank's own tokens

    @property
    def layer_input(self) -> int:
        """All that a recomputed layer keeps for the backward pass."""
        return self.width * self.shape.hidden

    @property
    def kept_by_layer(self) -> int:
        """What a layer that is not recomputed keeps for the backward pass."""
        shape = self.shape
        norm = 2 * FLOAT32 + self.width  # its input, the normalised input and its output
        norms = norm * shape.norms * shape.hidden
        if shape.normalises_heads:
            norms += (norm - self.width) * (shape.query_width + shape.kv_heads * shape.key_dim)
        # FlashAttention keeps its queries and its output. Plain attention pads them, and reorders both.
        queries = (2 if self._uses_flash else 5) * shape.query_width
        keys = (1 if self._uses_flash else min(self._key_copies, MOST_KEYS_KEPT)) * shape.kv_width
        mlp = 4 * shape.mlp_width + 3 * shape.experts_per_token * shape.hidden
        return norms + self.width * (queries + keys + mlp)

    @property
    def outside_layers(self) -> int:
        """The embeddings, the last norm, the head's input with its gradient, and the loss's columns."""
        return (2 * FLOAT32 + 5 * self.width) * self.shape.hidden + 1024 * self.sequence_parallel_size

    @property
    def forward_temporaries(self) -> int:
        """The most that a layer holds in a pass with no gradient."""
        shape = self.shape
        # An adapted layer has its own output, the adapter's and their sum at once.
        mlp = self.width * ((4 if shape.has_adapters else 3) * shape.mlp_width)
        mlp += 3 * FLOAT32 * shape.experts_per_token * shape.hidden
        attention = 3 * FLOAT32 * shape.query_width + FLOAT32 * (self._key_copies + 1) * self._attended_kv_width
        if self.sequence_parallel_size > 1:  # an all-to-all's two buffers, which are largest in the backward pass
            attention += 2 * self.width * (3 * shape.query_width + self._attended_kv_width)
        return max(mlp, attention) + 4 * self.width * shape.hidden

    @property
    def backward_temporaries(self) -> int:
        """The most that a layer's backward pass adds to what the layer has kept."""
        key_gradients = self.width * self._key_copies * self._attended_kv_width
        return self.forward_temporaries + key_gradients

    @property
    def attention_scores(self) -> int:
        """Plain attention's scores or mask for one block of queries, with gradients. This is not per token."""
        if self._uses_flash:
            return 0
        heads = self.shape.heads // self.sequence_parallel_size
        return 6 * FLOAT32 * heads * QUERY_BLOCK * max(self.longest_sequence, 4 * QUERY_BLOCK)

    @property
    def _attended_kv_width(self) -> int:
        return self.shape.kv_width * kv_copies(self.shape.kv_heads, self.sequence_parallel_size)

    @property
    def _key_copies(self) -> int:
        return self.group_size + 1

    @property
    def _uses_flash(self) -> bool:
        shape = self.shape
        suits_flash = not shape.needs_explicit_scores and shape.key_dim == shape.value_dim <= 256
        return self.on_gpu and self.width < FLOAT32 and suits_flash
