"""Whole runs of vision-language models on text."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlcore.checkpoint import Checkpoint
from rlcore.errors import UserError
from rlcore.pretrained import open_tokenizer, read_processor_files
from rlcore.settings.schema.roles import ModelSettings
from tests.support.checkpoints import figures
from tests.support.inputs import inputs_of
from tests.support.modeling import plain
from tests.support.modeling.models import CHAT_TEMPLATE, COMMON, make_tokenizer, open_plain, save_model
from tests.support.modeling.vision_models import (
    PROCESSOR_FILES,
    assert_came_out_as_it_went_in,
    save_vision_model,
    stored_tensors,
    vision_config,
)
from tests.support.settings import settings_of, sums, write_rows
from tests.trainer.sft.conftest import fine_tune  # noqa: F401
from tests.trainer.sft.launches import write_jsonl
from tests.trainer.update.test_distillation_runs import taught_by
from trainer.export import export_checkpoint

PARTS_TEMPLATE = CHAT_TEMPLATE.replace("{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}")


def assert_is_whole(folder, original):
    assert_came_out_as_it_went_in(folder, original)
    assert {name: (folder / name).read_bytes() for name in PROCESSOR_FILES} == PROCESSOR_FILES


def exported(checkpoint, target):
    export_checkpoint(Checkpoint.open(checkpoint), target)
    return target


def with_template_for_the_processor_alone(folder):
    save_vision_model(folder, "idefics3")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PARTS_TEMPLATE}))
    return folder


@pytest.mark.parametrize(
    ("architecture", "lora_rank"),
    [
        ("qwen2_5_vl", 0),  # its files have other names than its class
        pytest.param("qwen2_5_vl", 2, marks=pytest.mark.slow),
        pytest.param("qwen3_5", 0, marks=pytest.mark.slow),
    ],
)
def test_final_best_and_an_exported_checkpoint_are_the_whole_model(run, tmp_path, architecture, lora_rank):
    original = save_vision_model(tmp_path / "original", architecture)
    model = shutil.copytree(original, tmp_path / "model")
    settings = [f"model.path={model}", f"model.lora_rank={lora_rank}", "actor.optim.lr=0.01", "trainer.save_freq=1"]
    settings += [f"data.val_files={write_rows(tmp_path, sums(2), 'test')}", "trainer.test_freq=1"]
    folder = run(*settings, "trainer.val_before_train=false")
    if not lora_rank:
        shutil.rmtree(model)
    export = exported(folder / "global_step_1", tmp_path / "export")
    for result in (folder / "final", folder / "best", export):
        assert_is_whole(result, original)
    torch.testing.assert_close(stored_tensors(export), stored_tensors(folder / "final"), atol=1e-7, rtol=0)


@pytest.mark.slow
def test_an_exported_checkpoint_stores_experts_as_the_starting_model_did(run, tmp_path):
    config = AutoConfig.for_model("qwen3_moe", **COMMON, num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
    model = save_model(tmp_path / "model", AutoModelForCausalLM.from_config(config))
    folder = run(f"model.path={model}", "trainer.save_freq=1")
    export = stored_tensors(exported(folder / "global_step_1", tmp_path / "export"))
    assert export.keys() == stored_tensors(model).keys() and "model.layers.0.mlp.experts.1.up_proj.weight" in export
    torch.testing.assert_close(export, stored_tensors(folder / "final"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_teacher_that_is_the_same_model_finds_no_divergence(run, tmp_path):
    model = save_vision_model(tmp_path / "model", "qwen3_vl")
    teacher = [*taught_by(model), f"data.val_files={write_rows(tmp_path, sums(2), 'test')}", "trainer.test_freq=1"]
    before, _ = figures(run(f"model.path={model}", *teacher))
    assert before["val/distillation_kl"] == pytest.approx(0, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_sft_with_a_template_that_reads_only_parts_equals_sft_with_a_plain_one(fine_tune, tmp_path, lora_rank):  # noqa: F811
    model = with_template_for_the_processor_alone(tmp_path / "model")
    settings = [f"model.path={model}", f"model.lora_rank={lora_rank}", "trainer.total_training_steps=1"]
    folder = fine_tune(*settings)
    assert_is_whole(folder / "final", model)
    assert (folder / "final/chat_template.json").read_bytes() == (model / "chat_template.json").read_bytes()
    make_tokenizer().save_pretrained(tmp_path / "tokenizer")
    other = fine_tune(*settings, f"model.tokenizer_path={tmp_path / 'tokenizer'}", name="plain")
    assert figures(folder) == figures(other)
    assert not (other / "final/chat_template.json").exists()  # it would hide the template that was trained with


@pytest.mark.slow
@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_checkpoint_of_the_text_only_class_resumes_exactly_as_the_whole_model(run, tmp_path, lora_rank):
    """The first release opened Qwen3.5 with AutoModelForCausalLM, and so wrote such checkpoints."""
    whole = save_vision_model(tmp_path / "whole", "qwen3_5")
    text_only = save_model(tmp_path / "text", AutoModelForCausalLM.from_pretrained(whole))
    settings = [f"model.lora_rank={lora_rank}", "actor.optim.lr=0.01", "trainer.save_freq=1"]
    settings += [f"data.val_files={write_rows(tmp_path, sums(2), 'test')}", "trainer.val_before_train=false"]
    unbroken = run(f"model.path={text_only}", *settings, "trainer.total_training_steps=2", name="unbroken")
    first = unbroken / "global_step_1"
    resumes = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={first}"]
    resumed = run(f"model.path={whole}", *settings, *resumes, "trainer.total_training_steps=2")

    assert_is_whole(resumed / "final", whole)
    want = stored_tensors(unbroken / "final")
    torch.testing.assert_close({name: stored_tensors(resumed / "final")[name] for name in want}, want, atol=0, rtol=0)
    validations = [
        figures(run(f"model.path={whole}", *settings, "trainer.val_only=true", name=name) / "val_only")
        for name in ("unbroken", "run")
    ]
    assert validations[0] == validations[1] and validations[0][0]["step"] == 2

    export_checkpoint(Checkpoint.open(unbroken / "global_step_2"), tmp_path / "export", base_model=whole)
    models = [open_plain(tmp_path / "export")]
    if lora_rank:
        models.append(peft.PeftModel.from_pretrained(open_plain(whole), tmp_path / "export/lora_adapter"))
    for model in models:
        torch.testing.assert_close(
            *(plain.logprobs(each, [4], [5, 6]) for each in (model, open_plain(unbroken / "final"))), atol=1e-4, rtol=0
        )


def test_a_row_whose_image_is_missing_is_refused_and_one_with_text_is_rendered_in_parts(tmp_path):
    model = with_template_for_the_processor_alone(tmp_path / "model")
    row = {"prompt": [{"role": "user", "content": "1+1="}]}

    def first_prompt(row):
        given = [f"model.path={model}", f"data.train_files={write_jsonl(tmp_path / 'train.jsonl', [row])}"]
        given += ["data.train_batch_size=1", "data.max_prompt_length=16", "data.max_response_length=8"]
        return list(inputs_of(settings_of(*given, "reward.default=exact")).training[0].prompt_ids)

    row["ground_truth"] = "2"
    assert first_prompt(row) == make_tokenizer()("u:1+1= a:")["input_ids"]
    with pytest.raises(UserError, match="images"):
        first_prompt(row | {"images": ["cat.png"]})
    with pytest.raises(UserError, match="image"):
        first_prompt(row | {"prompt": [{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}]})


@pytest.mark.parametrize("content", [b"", b"[]", b"{}", b'{"chat_template": 1}', b"\xff"])
def test_a_damaged_template_of_a_processor_is_named(tmp_path, content):
    make_tokenizer(chat_template=None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_bytes(content)
    with pytest.raises(UserError, match=r"chat_template\.json"):
        open_tokenizer(ModelSettings(path=str(tmp_path)))


def test_a_vision_model_with_no_processor_gets_a_warning(tmp_path, model_path, caplog):
    vision_config("qwen3_vl").save_pretrained(tmp_path)
    assert read_processor_files(ModelSettings(path=model_path())) == {}
    assert read_processor_files(ModelSettings(path=str(tmp_path))) == {}
    assert [record.msg.code for record in caplog.records if record.name == "rlcore.pretrained"] == ["processor_missing"]
