"""The sizes of a model that its memory depends on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.modeling_layers import GenericForSequenceClassification

from rlcore.roofline import ModelCost
from workers.memory.planning.tower import TowerShape
from workers.model.loading import config_size, config_sizes, longrope_limit
from workers.model.lora import plain_name
from workers.model.rates import model_cost
from workers.model.recurrent.widths import RecurrentWidths
from workers.model.units import Units


@dataclass(frozen=True)
class Count:
    """A count of parameters: the total, and how many are trained."""

    total: int
    trained: int

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter]) -> Self:
        sizes = [(parameter.numel(), parameter.requires_grad) for parameter in parameters]
        return cls(total=sum(size for size, _ in sizes), trained=sum(size for size, trained in sizes if trained))


@dataclass(frozen=True)
class ModelShape:
    """Parameter counts by FSDP unit, and the widths of what a layer computes for each token."""

    parameters: Count
    plain_parameters: int  # without adapters
    largest_layer: Count
    embedding: Count  # zero if it is in the root unit
    output_layer: Count  # zero if it is in the root unit
    root: Count  # with any vision tower
    tower: TowerShape
    largest_tensor: Count  # of all parameters, and of the trained ones
    largest_layer_tensor: int
    converted_bytes: int  # of weights that transformers rearranges as it loads them, such as experts that it stacks

    layers: int
    hidden: int
    vocabulary: int  # the output layer's width
    heads: int  # of the layer that has the most
    head_counts: frozenset[int]  # of all layers
    kv_heads: int
    key_dim: int
    value_dim: int
    recurrent: RecurrentWidths
    mlp_width: int  # summed over the experts that a token uses
    experts_per_token: int
    norms: int  # in a layer, over the hidden state
    normalises_heads: bool  # queries and keys have norms of their own
    needs_explicit_scores: bool  # attention has a soft cap or sinks
    transforms_logits: bool  # by a scale or a soft cap
    unsplittable_because: str | None  # why no group of ranks can share its sequences, as far as its config shows
    longrope_limit: int | None  # a longer sequence cannot be packed, and so cannot be shared
    cost: ModelCost  # of a token's arithmetic and traffic, in a 16-bit type

    @property
    def query_width(self) -> int:
        return self.heads * self.key_dim

    @property
    def kv_width(self) -> int:
        """A token's keys and values in one layer."""
        return self.kv_heads * (self.key_dim + self.value_dim)

    @property
    def has_adapters(self) -> bool:
        return self.plain_parameters < self.parameters.total

    @property
    def head(self) -> Count:
        """The output layer. If it is tied, this is all of the root unit but the vision tower."""
        if self.output_layer.total:
            return self.output_layer
        tower = self.tower
        return Count(
            self.root.total - tower.parameters, self.root.trained - (tower.parameters if tower.is_trained else 0)
        )

    def frozen(self) -> Self:
        counts: dict[str, Any] = {
            name: Count(value.total, 0) for name, value in vars(self).items() if isinstance(value, Count)
        }
        return replace(self, tower=replace(self.tower, is_trained=False), **counts)

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        """Reads the sizes of `model`, which may be on the meta device. A size that its config lacks gets a default."""
        config = model.config.get_text_config(decoder=True)

        def size(*names: str, default: int = 0) -> int:
            return config_size(config, *names) or default

        units = Units.of(model)
        largest_layer = max(units.layers, key=lambda layer: Count.of(layer.parameters()).total)
        outer_units = [unit for unit in (units.embedding, units.output_layer) if unit is not None]
        in_units = {id(parameter) for unit in (*units.layers, *outer_units) for parameter in unit.parameters()}
        parameters = list(model.parameters())

        hidden = size("hidden_size", default=model.get_input_embeddings().weight.shape[-1])
        heads = size("num_attention_heads", default=1)
        head_counts = getattr(config, "num_attention_heads_per_layer", None)
        head_counts = head_counts or config_sizes(config, "num_attention_heads")
        key_dim = size("qk_head_dim", "head_dim", default=hidden // heads)
        value_dim = size("v_head_dim", default=key_dim)
        kv_heads = size("num_key_value_heads", default=heads)
        dense_width = size("intermediate_size", "ffn_dim", default=4 * hidden)
        experts = size("num_experts_per_tok")
        expert_width = size("moe_intermediate_size", default=dense_width)
        shared_width = size("shared_expert_intermediate_size", default=size("n_shared_experts") * expert_width)
        norms = [name for name, module in largest_layer.named_modules() if "Norm" in type(module).__name__]
        head_norms = [name for name in norms if name.rpartition(".")[2].startswith(("q_", "k_"))]
        recurrent = RecurrentWidths.of(model)
        has_sinks = any(name.endswith("sinks") for name, _ in largest_layer.named_parameters())
        logit_settings = ("final_logit_softcapping", "logits_scaling", "logit_scale")

        return cls(
            parameters=Count.of(parameters),
            plain_parameters=sum(p.numel() for name, p in model.named_parameters() if plain_name(name)),
            largest_layer=Count.of(largest_layer.parameters()),
            embedding=Count.of(() if units.embedding is None else units.embedding.parameters()),
            output_layer=Count.of(() if units.output_layer is None else units.output_layer.parameters()),
            root=Count.of(parameter for parameter in parameters if id(parameter) not in in_units),
            tower=TowerShape.of(model),
            largest_tensor=Count(
                total=max(parameter.numel() for parameter in parameters),
                trained=max((parameter.numel() for parameter in parameters if parameter.requires_grad), default=0),
            ),
            largest_layer_tensor=max(parameter.numel() for parameter in largest_layer.parameters()),
            converted_bytes=_converted_bytes(model),
            layers=len(units.layers),
            hidden=hidden,
            vocabulary=getattr(model.get_output_embeddings(), "out_features", 1),
            heads=heads,
            head_counts=frozenset(head_counts or {heads}),
            kv_heads=kv_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            recurrent=recurrent,
            mlp_width=max(dense_width, experts * expert_width + shared_width),
            experts_per_token=experts,
            norms=len(norms) - len(head_norms),
            normalises_heads=bool(head_norms),
            needs_explicit_scores=has_sinks or bool(getattr(config, "attn_logit_softcapping", None)),
            unsplittable_because=_unsplittable_because(model),
            longrope_limit=longrope_limit(model),
            cost=model_cost(
                model, (len(units.layers) - recurrent.layers) * kv_heads * (key_dim + value_dim), torch.bfloat16
            ),
            transforms_logits=any(getattr(config, name, None) not in (None, 1) for name in logit_settings),
        )


def _unsplittable_because(model: PreTrainedModel) -> str | None:
    """A split is exact if tokens meet only in attention, and none depends on which others a rank has."""
    config = model.config.get_text_config(decoder=True)
    if other := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        return f"its {' and '.join(sorted(other))} layers need the whole sequence"
    if not model.is_backend_compatible():
        return "it does not use transformers' attention interface"
    if "dynamic" in (getattr(config, "rope_parameters", None) or {}).get("rope_type", ""):
        return "its rotary frequencies depend on the last position that a rank has"
    if model.get_output_embeddings() is None and not isinstance(model, GenericForSequenceClassification):
        return "it is not a decoder that scores a sequence by its last token"
    return None


def _converted_bytes(model: PreTrainedModel) -> int:
    """The bytes of the weights that transformers rearranges as it loads, which each process must copy."""
    conversions = [each for each in get_model_conversion_mapping(model) if isinstance(each, WeightConverter)]
    targets = [pattern for conversion in conversions for pattern in conversion.target_patterns]
    converted = (p for name, p in model.named_parameters() if any(re.search(target, name) for target in targets))
    return sum(parameter.nbytes for parameter in converted)
