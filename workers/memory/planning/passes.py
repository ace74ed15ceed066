"""The bytes that a sharded model needs on one rank: at rest, in a pass, and while its weights are gathered."""

from dataclasses import dataclass

from workers.memory.planning.activations import FLOAT32, Activations
from workers.memory.planning.shapes import Count, ModelShape
from workers.memory.planning.sizes import Kept
from workers.memory.planning.tower import ImageSizes


@dataclass(frozen=True)
class ModelMemory:
    """One model's bytes on a rank. A pass counts only working memory, not the weights, gradient or optimizer."""

    activations: Activations
    shards: int
    chunk_logits: int  # the most logits that exist at once
    logit_bytes: int  # for each of them, with the softmax's temporaries
    images: ImageSizes
    top_k_bytes: int = 0  # for each token, of the teacher's most likely tokens and of the loss on them

    @property
    def shape(self) -> ModelShape:
        return self.activations.shape

    @property
    def weights(self) -> int:
        return self._stored(self.shape.parameters) // self.shards

    @property
    def gradient(self) -> int:
        return FLOAT32 * self.shape.parameters.trained // self.shards

    @property
    def optimizer(self) -> int:
        """Adam's two moments."""
        return 2 * self.gradient

    @property
    def largest_shard(self) -> int:
        """The bytes of this rank's largest shard of any one tensor, as stored."""
        largest = self.shape.largest_tensor
        return max(FLOAT32 * largest.trained, self._width * largest.total) // self.shards

    def placeholders(self, budget: int) -> int:
        """The most that a rank encodes for a micro-batch. It may be all images, unless it is one longer sequence.

        A rank with a part of an image's tokens encodes the whole image.
        """
        size = self.activations.sequence_parallel_size
        whole_pass = max(budget * size, self.images.in_sequence)
        return min(whole_pass, max(budget, self.images.in_sequence) + 2 * self.images.in_image)

    def scoring(self, tokens: int, placeholders: int, reshards: bool) -> int:
        """A pass with no gradient. The output layer stays gathered from one micro-batch to the next."""
        shape = self.shape
        each = self.activations
        held = self._gathered(reshards) + self._compute(shape.output_layer) + tokens * each.outside_layers
        held += tokens * each.sequence_parallel_size * self.top_k_bytes
        held += placeholders * shape.tower.features(self._width)
        in_tower = self.images.in_image * shape.tower.forward_temporaries(self._width)
        in_layer = self._gathering(shape.largest_layer) + tokens * each.forward_temporaries + each.attention_scores
        return held + max(
            self._compute(shape.embedding) + self._gathering(self._largest_unit),
            self._gathering(self._largest_unit) + self._compute(shape.largest_layer),
            max(in_tower, in_layer) + self._receiving(self._largest_unit),
            self._receiving(self._largest_unit) + self._logits(tokens),
        )

    def training(self, tokens: int, placeholders: int, recomputed_layers: int, reshards: bool, kept: Kept) -> int:
        """A forward and backward pass. Its peak is at one of a few moments, which never coincide."""
        shape = self.shape
        each = self.activations
        kept_layers = shape.layers - recomputed_layers
        throughout = self._compute(shape.parameters) if kept.weights else self._gathered(reshards)
        throughout += FLOAT32 * shape.parameters.trained if kept.gradient else 0
        throughout += tokens * (each.outside_layers + recomputed_layers * each.layer_input)
        throughout += tokens * each.sequence_parallel_size * self.top_k_bytes
        throughout += placeholders * (shape.tower.features(self._width) + shape.tower.kept(self._width))
        all_kept = tokens * kept_layers * each.kept_by_layer
        head = shape.head

        def gathered(unit: Count) -> int:
            return 0 if kept.weights else self._compute(unit)

        # Each chunk of logits makes a whole gradient for the output layer, which is added to the earlier chunks'.
        in_head = all_kept + gathered(shape.output_layer) + self._receiving(self._largest_unit)
        in_head += max(self._logits(tokens) + self._width * head.trained, 3 * self._width * head.trained)
        in_head = max(in_head, all_kept + gathered(head) + self._gathering(head))

        # A trained tower gets a gradient of zeros right after the head, in case this rank has no image.
        tower_gradient = self._width * shape.tower.parameters if shape.tower.is_trained else 0
        reducing_head = all_kept + tower_gradient + self._reducing(shape.output_layer)

        # A recomputed layer's turn comes when the later layers' activations have been freed. FSDP holds a unit's
        # float32 gradient until the next unit is reduced, and gathers the next layer ahead of time.
        in_layer = tokens * (max(kept_layers, 1) * each.kept_by_layer + each.backward_temporaries)
        in_layer += each.attention_scores + self._width * shape.root.trained
        in_layer += FLOAT32 * shape.output_layer.trained + self._reducing(shape.largest_layer)
        in_layer += gathered(shape.largest_layer) + self._gathering(shape.largest_layer)

        embedding = shape.embedding if shape.embedding.total else shape.head
        in_embedding = FLOAT32 * shape.largest_layer.trained + tower_gradient + gathered(embedding)
        in_embedding += max(self._reducing(embedding), self._gathering(embedding))

        # The tower runs first, so its backward pass comes last, and the root unit is reduced after that.
        in_tower = self.images.in_image * shape.tower.update_temporaries(self._width)
        in_tower += max(self._width * shape.root.trained, self._receiving(shape.root))
        at_end = FLOAT32 * max(shape.embedding.trained, shape.largest_layer.trained)
        at_end += max(in_tower, self._reducing(shape.root))
        return throughout + max(in_head, reducing_head, in_layer, in_embedding, at_end)

    def gathering_one_tensor(self, width: int, offloaded: bool) -> int:
        """The bytes to gather a tensor for a sync or export, at `width` bytes an element, beside the previous one."""
        shape = self.shape
        whole = width * shape.largest_tensor.total
        own = (self.largest_shard if offloaded else 0) + whole // self.shards
        merging = (3 * FLOAT32 + self._width) * shape.largest_layer_tensor if shape.has_adapters else 0
        previous = width * shape.largest_layer_tensor
        return max(own + (whole if self.shards > 1 else 0), merging + whole) + previous

    @property
    def _width(self) -> int:
        return self.activations.width

    @property
    def _largest_unit(self) -> Count:
        shape = self.shape
        return max(shape.embedding, shape.output_layer, shape.root, shape.largest_layer, key=lambda unit: unit.total)

    def _stored(self, unit: Count) -> int:
        return FLOAT32 * unit.trained + self._width * (unit.total - unit.trained)

    def _compute(self, unit: Count) -> int:
        """A unit's gathered weights."""
        return self._width * unit.total

    def _gathered(self, reshards: bool) -> int:
        """The weights that stay gathered for a whole pass."""
        shape = self.shape
        all_layers = shape.parameters.total - shape.root.total - shape.embedding.total - shape.output_layer.total
        return self._compute(shape.root) + (0 if reshards else self._width * all_layers)

    def _receiving(self, unit: Count) -> int:
        """An all-gather's buffer, which FSDP frees only once the next one has arrived."""
        return self._compute(unit) if self.shards > 1 else 0

    def _gathering(self, unit: Count) -> int:
        """What gathering a unit takes beside its gathered weights: the converted shard, and the buffers."""
        converted = self._width * unit.trained // self.shards
        return converted + self._receiving(unit) + self._receiving(self.shape.largest_layer)

    def _reducing(self, unit: Count) -> int:
        """A unit's gradient in float32, beside either the original or this rank's reduced part."""
        return FLOAT32 * unit.trained + max(self._width * unit.trained, FLOAT32 * unit.trained // self.shards)

    def _logits(self, tokens: int) -> int:
        return self.logit_bytes * min(self.chunk_logits, tokens * self.shape.vocabulary)
