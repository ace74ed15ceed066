"""The bytes that a model's layers hold for each token.

The counts are for eager PyTorch. Compiled layers keep less, and a token budget may grow into the difference.
Those for recurrent layers are fitted to what transformers' plain-torch code allocates. Its fast kernels need less.
"""

from dataclasses import dataclass

from workers.fsdp.sequence_parallel import kv_copies
from workers.memory.planning.shapes import ModelShape
from workers.model.packed_attention import MOST_KEYS_KEPT
from workers.model.plain_attention import QUERY_BLOCK
from workers.model.recurrent.packed import MOST_STACKED_KEPT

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
        return norms + self.width * mlp + max(self.width * (queries + keys), self._kept_by_recurrence)

    @property
    def outside_layers(self) -> int:
        """The embeddings, the last norm, the head's input with its gradient, and the loss's columns."""
        return (2 * FLOAT32 + 5 * self.width) * self.shape.hidden + 1024 * self.sequence_parallel_size

    @property
    def forward_temporaries(self) -> int:
        """The most that a layer holds in a pass with no gradient."""
        return self._temporaries(self._in_recurrence(by_heads=17, by_channels=6))

    @property
    def backward_temporaries(self) -> int:
        """The most that a layer's backward pass adds to what the layer has kept."""
        key_gradients = self.width * self._key_copies * self._attended_kv_width
        return self._temporaries(self._in_recurrence(by_heads=3, by_channels=4)) + key_gradients

    def _temporaries(self, recurrence: int) -> int:
        shape = self.shape
        # An adapted layer has its own output, the adapter's and their sum at once.
        mlp = self.width * ((4 if shape.has_adapters else 3) * shape.mlp_width)
        mlp += 3 * FLOAT32 * shape.experts_per_token * shape.hidden
        attention = 3 * FLOAT32 * shape.query_width + FLOAT32 * (self._key_copies + 1) * self._attended_kv_width
        if self.sequence_parallel_size > 1:  # an all-to-all's two buffers, which are largest in the backward pass
            attention += 2 * self.width * (3 * shape.query_width + self._attended_kv_width)
        return max(mlp, attention, recurrence) + 4 * self.width * shape.hidden

    @property
    def _kept_by_recurrence(self) -> int:
        """With the stacks' padding, and the tokens that they read again."""
        return int(MOST_STACKED_KEPT * self._in_recurrence(by_heads=16, by_channels=6))

    def _in_recurrence(self, by_heads: int, by_channels: int) -> int:
        """The bytes of so many tensors in the delta rule, which is in float32, and around the convolution."""
        recurrent = self.shape.recurrent
        if not recurrent.layers:
            return 0
        stacking = (FLOAT32 + self.width) * self.shape.hidden
        return by_heads * FLOAT32 * recurrent.heads_width + by_channels * self.width * recurrent.channels + stacking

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
