"""The parts of a model that FSDP gathers one at a time."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

from torch import nn
from transformers import PreTrainedModel

from workers.model.loading import decoder_layers


@dataclass(frozen=True)
class Units:
    """A model's FSDP units. All other parameters form the root unit, which stays gathered for a whole pass.

    Tied embeddings are in the root unit, since both ends of the pass use them.
    """

    layers: list[nn.Module]
    embedding: nn.Module | None
    output_layer: nn.Module | None

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))

        def if_untied(module: nn.Module | None, kind: type[nn.Module]) -> nn.Module | None:
            is_untied = isinstance(module, kind) and all(uses[id(p)] == 1 for p in module.parameters())
            return module if is_untied else None

        return cls(
            layers=decoder_layers(model),
            embedding=if_untied(model.get_input_embeddings(), nn.Embedding),
            output_layer=if_untied(model.get_output_embeddings(), nn.Linear),
        )
