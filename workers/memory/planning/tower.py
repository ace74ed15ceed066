"""The sizes of a vision tower, and the bytes that it holds for each of an image's placeholder tokens.

The counts are for eager PyTorch, with an attention kernel that keeps no scores.
"""

from dataclasses import dataclass
from typing import Self

from torch import nn
from transformers import PreTrainedModel

from rlcore.types import ImageUse
from workers.model.loading import vision_layers
from workers.model.vision import vision_modules, vision_parameters

_FLOAT32 = 4


@dataclass(frozen=True)
class ImageSizes:
    """The most placeholders of a run's images."""

    in_image: int = 0
    in_sequence: int = 0

    @classmethod
    def of(cls, images: ImageUse | None, longest_sequence: int) -> Self:
        if images is None:
            return cls()
        in_image = min(images.most_tokens or longest_sequence, longest_sequence)
        return cls(in_image, min(in_image * (images.most_in_sequence or longest_sequence), longest_sequence))


@dataclass(frozen=True)
class TowerShape:
    """A vision tower with its projector. The defaults describe a model that has none, and every count is then 0.

    `width` in the methods is the bytes of a number in the compute type.
    """

    parameters: int = 0
    is_trained: bool = False
    layers: int = 0
    hidden: int = 0
    mlp_width: int = 0
    patches: int = 0  # for each placeholder
    patch_values: int = 0  # the pixel values of one patch
    masked_keys: int = 0  # the length of a patch's row in the attention mask, if there is one
    outputs: int = 0  # the embeddings, and what Qwen3-VL adds to each of the decoder's first layers
    output_width: int = 0

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        layers = vision_layers(model)
        if not layers:
            return cls()
        config = model.config.vision_config
        parameters = vision_parameters(model)
        mlp_output = [module for module in layers[0].modules() if isinstance(module, nn.Linear)][-1]
        modules = (module for part in vision_modules(model).values() for module in part.modules())
        patch_embedding = next((module for module in modules if isinstance(module, nn.Conv2d | nn.Conv3d)), None)
        tile_scale = getattr(model.config, "scale_factor", None)  # only of models that cut an image into tiles
        return cls(
            parameters=sum(parameter.numel() for parameter in parameters),
            is_trained=any(parameter.requires_grad for parameter in parameters),
            layers=len(layers),
            hidden=mlp_output.out_features,
            mlp_width=mlp_output.in_features,
            patches=(tile_scale or getattr(config, "spatial_merge_size", 1)) ** 2,
            patch_values=0 if patch_embedding is None else patch_embedding.weight[0].numel(),
            masked_keys=(config.image_size // config.patch_size) ** 2 if tile_scale else 0,
            outputs=1 + len(getattr(config, "deepstack_visual_indexes", None) or ()),
            output_width=model.get_input_embeddings().weight.shape[-1],
        )

    def features(self, width: int) -> int:
        """The tower's outputs: for each image, joined, and in the order of the pass's tokens."""
        return 3 * width * self.outputs * self.output_width

    def forward_temporaries(self, width: int) -> int:
        """The most that encoding holds in a pass with no gradient. The rotary embedding is applied in float32."""
        attention = (3 * width + 5 * _FLOAT32) * self.hidden
        in_layer = max(attention, 3 * width * self.mlp_width) + 4 * width * self.hidden
        return self.patches * (self._inputs(width) + in_layer)

    def kept(self, width: int) -> int:
        """What a trained tower keeps for the backward pass: the pixels, each layer's input, and all of a projector."""
        if not self.is_trained:
            return 0
        projector = (2 * _FLOAT32 + 3 * width) * self.hidden
        return self.patches * (self._inputs(width) + width * self.layers * self.hidden + self.outputs * projector)

    def update_temporaries(self, width: int) -> int:
        """The most that one image adds to `kept` in an update. If the tower is trained, that is a recomputed layer."""
        norms = 2 * (2 * _FLOAT32 + width) * self.hidden
        layer = norms + width * (7 * self.hidden + 4 * self.mlp_width)
        return self.forward_temporaries(width) + (self.patches * layer if self.is_trained else 0)

    def _inputs(self, width: int) -> int:
        return width * self.patch_values + (1 + width) * self.masked_keys
