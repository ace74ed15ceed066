"""LoRA adapters from peft on a model's linear layers: added, switched off, merged and saved."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlcore.errors import UserError, first_line
from rlcore.pretrained import is_vision_language
from rlcore.settings.schema.roles import WeightsSettings
from workers.model.loading import open_model
from workers.model.vision import renamed, text_only_renames, vision_set_aside

_NAME = "default"
FullTensor = Callable[[Tensor], Tensor]  # gathers a parameter that may be sharded


class Adapters:
    def __init__(self, model: PreTrainedModel, settings: WeightsSettings, seed: int) -> None:
        """Adds adapters to the decoder in place, and freezes the rest. Every rank initialises them identically."""
        import peft  # The import takes seconds, and most runs do not need it.

        output_layer = model.get_output_embeddings()
        torch.manual_seed(seed)
        with _explaining_errors(settings), vision_set_aside(model):
            config = _lora_config(model, settings)
            if settings.lora_adapter_path:
                _check_text_only(model, settings.lora_adapter_path)
                self._peft = peft.PeftModel.from_pretrained(
                    model,
                    settings.lora_adapter_path,
                    config=config,
                    is_trainable=True,
                    torch_device="cpu",
                    key_mapping=text_only_renames(model) or None,
                )
            else:
                self._peft = peft.get_peft_model(model, config)
        model.eval()
        self._layers = {name: m for name, m in model.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer)}
        trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        plain = all(name.endswith((f"lora_A.{_NAME}.weight", f"lora_B.{_NAME}.weight")) for name in trained)
        linear = all(isinstance(layer.get_base_layer(), nn.Linear | Conv1D) for layer in self._layers.values())
        if not (plain and linear and model.get_output_embeddings() is output_layer):
            raise UserError(
                "LoRA here is plain adapters on the linear layers of the model's body: not on embeddings, the output "
                "layer or fused experts, and with no DoRA or trained bias. Check target_modules or lora_adapter_path."
            )
        if is_vision_language(model.config):  # on the whole model, a name such as q_proj matches the vision tower too
            self._peft.peft_config[_NAME].target_modules = set(self._layers)

    @contextmanager
    def off(self) -> Iterator[None]:
        """Disables the adapters by scaling them to 0. peft's switch changes `requires_grad`, which FSDP caches."""
        for layer in self._layers.values():
            layer.set_scale(_NAME, 0)
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.set_scale(_NAME, 1)

    def merge(self, name: str, weight: Tensor, full_tensor: FullTensor) -> Tensor:
        """The parameter `name` [any shape] of the plain model with its adapter added in float32, if it has one."""
        layer = self._layers.get(name.removesuffix(".weight"))
        if layer is None:
            return weight
        up, down = (full_tensor(factor[_NAME].weight).float() for factor in (layer.lora_B, layer.lora_A))
        change = up @ down * layer.scaling[_NAME]
        return weight.float() + (change.T if layer.fan_in_fan_out else change)

    def fold_in(self) -> None:
        """Makes the model a plain one again, with the adapters in its weights."""
        self._peft.merge_and_unload()

    def gather(self, full_tensor: FullTensor) -> dict[str, Tensor]:
        return {name: full_tensor(p).cpu() for name, p in self._peft.named_parameters() if plain_name(name) is None}

    def save(self, gathered: dict[str, Tensor], folder: Path) -> None:
        """Writes the gathered adapters as a folder that `PeftModel.from_pretrained` opens."""
        self._peft.save_pretrained(str(folder), state_dict=gathered, save_embedding_layers=False)

    def save_config(self, folder: Path) -> None:
        self._peft.peft_config[_NAME].save_pretrained(str(folder))


def add_empty_adapters(model: PreTrainedModel, settings: WeightsSettings) -> None:
    """Gives a model on the meta device the adapters' shapes, and freezes the rest. No weights are read."""
    import peft

    with _explaining_errors(settings), vision_set_aside(model), torch.device("meta"):
        peft.inject_adapter_in_model(_lora_config(model, settings), model)


def open_merged(settings: WeightsSettings, with_vision: bool = False) -> PreTrainedModel:
    """Loads the model that a run starts from, with any stored adapter merged into its weights."""
    model = open_model(settings, with_vision=with_vision)
    if settings.lora_adapter_path:
        Adapters(model, settings, seed=0).fold_in()
    return model


def plain_name(name: str) -> str | None:
    """A parameter's name in the model without adapters. None for an adapter's own."""
    return None if ".lora_" in name else name.replace(".base_layer.", ".")


def stored_name(name: str) -> str:
    """The name in peft's files of an adapter's parameter."""
    return "base_model.model." + name.replace(f".{_NAME}.weight", ".weight")


def _check_text_only(model: PreTrainedModel, folder: str) -> None:
    """Refuses an adapter that changes the vision tower. peft would skip that part, and the export would lack it."""
    import peft

    if not is_vision_language(model.config):
        return
    modules = dict(model.named_modules())
    for name, weight in peft.load_peft_weights(folder, device="cpu", key_mapping=text_only_renames(model)).items():
        path, _, factor = name.removeprefix("base_model.model.").rpartition(".lora_")
        is_neutral = factor == "A.weight" or (factor == "B.weight" and not weight.any())
        if path not in modules and not is_neutral:
            raise UserError(
                f"The adapter in {folder} has {name}, which is not an adapter of the language model.\n"
                "Merge the adapter into the model with peft's merge_and_unload, and train the result."
            )


def _lora_config(model: PreTrainedModel, settings: WeightsSettings) -> Any:
    import peft

    if settings.lora_adapter_path:
        config = peft.PeftConfig.from_pretrained(settings.lora_adapter_path)
        if getattr(config, "megatron_config", None):  # peft would import any module that the file names
            raise UserError(f"The adapter in {settings.lora_adapter_path} is for Megatron. Use a plain LoRA adapter.")
        config.inference_mode = False
        if isinstance(getattr(config, "target_modules", None), set):
            renames = text_only_renames(model)
            config.target_modules = {renamed(name, renames) for name in config.target_modules}
        return config
    return peft.LoraConfig(
        r=settings.lora_rank,
        lora_alpha=settings.lora_alpha,
        task_type="CAUSAL_LM",
        target_modules=settings.target_modules,
        exclude_modules=settings.exclude_modules,
    )


@contextmanager
def _explaining_errors(settings: WeightsSettings) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RuntimeError) as error:
        key = "lora_adapter_path" if settings.lora_adapter_path else "target_modules"
        raise UserError(f"Cannot add LoRA to {settings.path}: {first_line(error)}\nCheck {key}.") from error
