"""Vision-language models on text, on real FSDP2 ranks, against plain transformers."""

import asyncio
import shutil
from functools import cache
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from rlcore.batching.batch import Batch
from rlcore.errors import UserError
from rlcore.settings.schema.reward import RewardModelSettings
from rlcore.settings.schema.roles import WeightsSettings
from rlcore.types import Request, SamplingParams
from tests.support.engines import SIZES, on, running
from tests.support.modeling import plain
from tests.support.modeling.models import make_model, open_plain, save_model
from tests.support.modeling.vision_models import (
    IMAGE,
    VIDEO,
    VISION_ARCHITECTURES,
    assert_came_out_as_it_went_in,
    is_text,
    make_vision_model,
    save_vision_model,
    stored_tensors,
)
from tests.support.workers import ReusableWorker, generate, gradients, weights
from tests.workers.test_fsdp import OBJECTIVE, load, mini_batch, plain_gradients
from workers.memory.planning.empty_models import empty_critic, empty_policy, empty_reward_model
from workers.memory.planning.shapes import ModelShape
from workers.model.loading import open_model
from workers.model.lora import open_merged
from workers.model.storage.saving import save_model as export_model
from workers.model.storage.untrained import Untrained
from workers.roles.generator import Generator
from workers.roles.models import Models
from workers.roles.trainer import Trainer

ROWS = [
    ([5, IMAGE, 7, 8], [9, IMAGE, IMAGE, 3], 0),
    ([5, IMAGE, 7, 8], [VIDEO], 0),
    ([20, 21], [62, IMAGE, 63, 4, 5], 1),
]


@pytest.fixture(scope="module")
def vision_path(tmp_path_factory):
    return cache(lambda architecture: save_vision_model(tmp_path_factory.mktemp(architecture), architecture))


@torch.no_grad()
def plain_logprobs(model):
    return torch.cat([plain.logprobs(model, prompt, response) for prompt, response, _ in ROWS])


@pytest.mark.parametrize(
    ("architecture", "workers"),
    [
        pytest.param(name, workers, marks=[] if workers == 1 or name == "qwen3_vl" else pytest.mark.slow)
        for name in VISION_ARCHITECTURES
        for workers in (1, 2)
    ],
)
def test_a_step_on_text_with_placeholders_is_that_of_plain_transformers(
    group_of, vision_path, tmp_path, architecture, workers
):
    path = vision_path(architecture)
    model = open_plain(path)
    group = load(group_of(workers), path, "actor.optim.weight_decay=0.5")
    packs = group.call(ReusableWorker.run, lambda worker: worker.models.architecture.packs)[0]
    assert packs

    group.call(Generator.start_generating, 0)
    requests = [Request(seed, [5, IMAGE, 7], SamplingParams(12, temperature=3.0), seed) for seed in range(8)]
    completions = generate(group, requests)
    assert any({IMAGE, VIDEO} & set(completion.token_ids[:-1]) for completion in completions)
    for completion in completions:
        want = plain.logprobs(model, [5, IMAGE, 7], completion.token_ids, temperature=3.0)
        assert completion.logprobs == pytest.approx(want.tolist(), abs=1e-4)

    logprobs = group.call(Models.score, Batch.from_rows(*zip(*ROWS, strict=True)), "actor")
    torch.testing.assert_close(logprobs, plain_logprobs(model), atol=2e-5, rtol=1e-4)
    group.call(Trainer.backward, mini_batch(ROWS), OBJECTIVE)
    want = {name: gradient for name, gradient in plain_gradients(path, ROWS).items() if is_text(name)}
    for rank_gradients in group.call(ReusableWorker.run, gradients):
        torch.testing.assert_close(rank_gradients, want, atol=2e-5, rtol=1e-4)

    group.call(Trainer.step, 0.1)
    group.call(Trainer.export, tmp_path)
    assert_came_out_as_it_went_in(tmp_path, path)
    exported = {name: weight for name, weight in open_plain(tmp_path).named_parameters() if is_text(name)}
    torch.testing.assert_close(exported, group.call(ReusableWorker.run, weights)[0], atol=0, rtol=0)


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(name, marks=[] if name == "idefics3" else pytest.mark.slow) for name in VISION_ARCHITECTURES],
)
def test_lora_adapts_the_decoder_alone_and_opens_on_the_whole_model(group_of, vision_path, tmp_path, architecture):
    path = vision_path(architecture)
    group = load(group_of(1), path, "model.lora_rank=2")
    group.call(Trainer.backward, mini_batch(ROWS), OBJECTIVE)
    group.call(Trainer.step, 0.01)
    group.call(Trainer.export, tmp_path)
    assert_came_out_as_it_went_in(tmp_path, path)

    adapted = peft.PeftModel.from_pretrained(open_plain(path), tmp_path / "lora_adapter")
    assert all(is_text(name) for name, _ in adapted.named_parameters() if ".lora_" in name)
    want = group.call(Models.score, Batch.from_rows(*zip(*ROWS, strict=True)), "actor")
    reopened = open_merged(WeightsSettings(path=path, lora_adapter_path=str(tmp_path / "lora_adapter")))
    for model in (adapted, open_plain(tmp_path), reopened):
        torch.testing.assert_close(plain_logprobs(model), want, atol=5e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_an_adapter_that_changes_the_vision_tower_is_refused(vision_path, tmp_path):
    path = vision_path("idefics3")
    adapted = peft.get_peft_model(open_plain(path), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    settings = WeightsSettings(path=path, lora_adapter_path=str(tmp_path))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name and is_text(name):
            parameter.data.fill_(0.1)
    adapted.save_pretrained(tmp_path)
    torch.testing.assert_close(plain_logprobs(open_merged(settings)), plain_logprobs(adapted), atol=5e-5, rtol=1e-4)

    adapted.base_model.model.model.vision_model.encoder.layers[0].self_attn.q_proj.lora_B["default"].weight.data += 1
    adapted.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"(?s)vision_model.*merge_and_unload"):
        open_merged(settings)


@pytest.mark.parametrize("architecture", VISION_ARCHITECTURES)
def test_the_memory_plan_counts_the_decoder_alone(vision_path, architecture):
    settings = WeightsSettings(path=vision_path(architecture))
    size = sum(tensor.numel() for name, tensor in stored_tensors(settings.path).items() if is_text(name))
    shape = ModelShape.of(empty_policy(settings))
    assert (shape.parameters.total, shape.layers, shape.hidden) == (size, 2, 32)
    assert ModelShape.of(empty_critic(settings)).layers == 2


@pytest.mark.slow
def test_a_classifier_with_a_vision_tower_is_a_reward_model_and_starts_a_critic(group_of, vision_path, tmp_path):
    classifier = make_vision_model("qwen3_5", auto_class=AutoModelForSequenceClassification, labels=1)
    path = save_model(tmp_path, classifier)
    assert ModelShape.of(empty_reward_model(RewardModelSettings(model_path=path))).layers == 2
    roles = ["algorithm.adv_estimator=gae", f"critic.model.path={path}", "critic.fsdp.dtype=float32"]
    roles += ["reward.reward_model.enable=true", f"reward.reward_model.model_path={path}"]
    group = load(group_of(2), vision_path("qwen3_5"), *roles, "reward.reward_model.dtype=float32")

    with torch.no_grad():
        states = [classifier.model(torch.tensor([prompt + response]))[0][0] for prompt, response, _ in ROWS]
        scores = [classifier.score(state)[:, 0] for state in states]
    batch = Batch.from_rows(*zip(*ROWS, strict=True))
    values = torch.cat([score[len(row[0]) - 1 : -1] for score, row in zip(scores, ROWS, strict=True)])
    torch.testing.assert_close(group.call(Models.score, batch, "critic"), values, atol=5e-5, rtol=1e-4)
    rewards = torch.stack([score[-1] for score in scores])
    torch.testing.assert_close(group.call(Models.score, batch, "reward_model"), rewards, atol=5e-5, rtol=1e-4)


def test_a_model_that_was_saved_without_its_vision_tower_opens(vision_path, tmp_path):
    folder = Path(shutil.copytree(vision_path("qwen3_5"), tmp_path / "model"))
    tensors = {name: tensor for name, tensor in stored_tensors(folder).items() if is_text(name)}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    model = open_model(WeightsSettings(path=str(folder)))
    torch.testing.assert_close(plain_logprobs(model), plain_logprobs(open_plain(vision_path("qwen3_5"))))


def reexport(source, target, **overrides):
    settings = WeightsSettings(path=str(source), override_config=overrides)
    model = open_model(settings)
    export_model(model, model.state_dict(), Untrained.of_model(model, settings), target, torch.float32)
    return stored_tensors(target)


@pytest.mark.parametrize("layout", ["shards", "pickle"])
def test_a_text_model_keeps_tensors_that_transformers_does_not_load(tmp_path, layout):
    model = make_model()
    head = {"model.layers.2.eh_proj.weight": torch.randn(4, 6).T}  # as a further layer, like DeepSeek's and GLM's
    if layout == "shards":
        state = model.state_dict() | head
        model.save_pretrained(tmp_path / "model", state_dict=state, max_shard_size="20KB")
    else:
        model.config.save_pretrained(tmp_path / "model")
        torch.save(model.state_dict() | head, tmp_path / "model/pytorch_model.bin")  # with a copy of the tied layer
    want = dict(model.named_parameters()) | head
    torch.testing.assert_close(reexport(tmp_path / "model", tmp_path / "whole"), want, atol=0, rtol=0)
    shortened = reexport(tmp_path / "model", tmp_path / "short", num_hidden_layers=1)
    assert set(shortened) == {name for name in want if not name.startswith("model.layers.1.")}


def test_a_loaded_tensor_is_not_exported_again_under_its_stored_name(tmp_path):
    """GPT-2's files lack the prefix that its class has."""
    model = make_model("gpt2")
    model.save_pretrained(tmp_path / "model")
    file = tmp_path / "model/model.safetensors"
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in load_file(file).items()}
    save_file(tensors, file, metadata={"format": "pt"})
    assert set(reexport(tmp_path / "model", tmp_path / "export")) == set(dict(model.named_parameters()))


@pytest.mark.parametrize(
    "case",
    [
        *(on("vllm", 1, architecture, slow=True) for architecture in VISION_ARCHITECTURES),
        *(on("sglang", 1, architecture, slow=True) for architecture in ("qwen2_5_vl", "qwen3_vl", "qwen3_5")),
    ],
)
def test_an_external_engine_takes_the_decoders_weights(cluster, tmp_path, case):
    name, devices, architecture = case
    if architecture == "qwen3_5" and not torch.cuda.is_available():
        pytest.skip("on a CPU, the engines have no float32 kernels for linear attention")
    path = save_vision_model(tmp_path, architecture, **SIZES)
    model = make_vision_model(architecture, seed=1, **SIZES)
    request = Request(0, [5, IMAGE, 7, VIDEO], SamplingParams(12), 0)

    async def sample(engine):
        await engine.load_weights([[(key, p) for key, p in model.named_parameters() if is_text(key)]], 0)
        await engine.wake()
        await engine.resume()
        return await engine.generate(request)

    with running(name, devices, path) as engine:
        completion = asyncio.run(sample(engine))
    want = plain.logprobs(model, request.prompt_ids, completion.token_ids)
    assert completion.logprobs == pytest.approx(want.tolist(), abs=1e-2 if torch.cuda.is_available() else 2e-4)
