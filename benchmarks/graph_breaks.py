"""Counts the graph breaks in a compiled layer: `python -m benchmarks.graph_breaks`. It needs no GPU."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.random_models import SMALL
from rlcore.batching.batch import Batch
from rlcore.batching.packing import pack
from workers.model.attention import route_attention
from workers.model.head import run_body
from workers.model.loading import decoder_layers
from workers.model.packed_attention import PackedAttention


def count_graph_breaks(model_type: str, trains: bool = False) -> int:
    """Traces one layer of a small model of this type, and returns how many more graphs than one its pass runs."""
    config = AutoConfig.for_model(**SMALL | {"model_type": model_type, "num_hidden_layers": 1, "vocab_size": 16})
    model = AutoModelForCausalLM.from_config(config).eval()
    route_attention(model)
    graphs_run = []

    def counting_backend(graph: torch.fx.GraphModule, _: list[torch.Tensor]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            graphs_run.append(graph)
            return graph(*inputs)

        return run

    (layer,) = decoder_layers(model)
    layer.forward = torch.compile(layer.forward, backend=counting_backend, dynamic=True)
    packed = pack(Batch.from_rows([[1, 2, 3]] * 2, [[4, 5, 6], [7, 8]], [0, 0]))
    attend = PackedAttention(packed.segments, model.device)
    with torch.set_grad_enabled(trains):
        run_body(model, packed.token_ids, position_ids=packed.positions[None], use_cache=False, attend=attend)
    if not graphs_run:
        raise RuntimeError("The layer was not compiled. Unset TORCHDYNAMO_DISABLE and TORCH_COMPILE_DISABLE.")
    return len(graphs_run) - 1


def main() -> None:
    for model_type in ("qwen2", "qwen3"):
        generating = count_graph_breaks(model_type)
        training = count_graph_breaks(model_type, trains=True)
        print(f"{model_type}: {generating} graph breaks in a layer when generating, and {training} when training")


if __name__ == "__main__":
    main()
