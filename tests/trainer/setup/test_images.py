"""What a launch with images learns, and refuses, before any weights load."""

import json
from pathlib import Path

import pytest

from rlcore.data.records import make_row
from rlcore.errors import UserError
from rlcore.types import ImageUse
from tests.support.inputs import inputs_of
from tests.support.modeling.image_models import make_image_tokenizer, picture, save_image_model
from tests.support.modeling.models import save_model
from tests.support.settings import launch_of, write_rows
from tests.trainer.update.test_distillation_runs import taught_by
from trainer.plan.describe import describe_plan
from trainer.plan.facts import gather_facts
from trainer.plan.images import with_idle_image_keys
from workers.cluster.devices import Devices

TEXT = make_row("arithmetic", "1+1=", "2") | {"images": []}
TWO_IMAGES = TEXT | {"images": [picture(0, 12, 8), picture(1, 16, 16)]}  # 6 and 16 tokens
FREEZE = "actor_rollout_ref.actor.freeze_vision_tower"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_image_model(tmp_path_factory.mktemp("model"), "qwen3_vl")


@pytest.fixture
def open_run(model, tmp_path):
    def open_run(*overrides, training=(TEXT, TWO_IMAGES), validation=(TEXT,)):
        given = [f"model.path={model}", "data.max_prompt_length=64", "data.max_response_length=8"]
        given += [f"data.train_files={write_rows(tmp_path, training)}", "data.train_batch_size=1"]
        launch = launch_of(*given, f"data.val_files={write_rows(tmp_path, validation, 'test')}", *overrides)
        inputs = inputs_of(launch.settings)
        return launch, inputs, gather_facts(launch.settings, inputs, Devices("cpu", 1, 1))

    return open_run


def test_workers_and_the_plan_learn_of_the_images(open_run):
    launch, inputs, facts = open_run("data.mm_processor_kwargs.max_pixels=300")
    assert inputs.roles.images == ImageUse({"max_pixels": 300}, True, most_tokens=16, most_in_sequence=2)
    assert "2 in 1 row; 11 tokens each on average, and at most 16" in describe_plan(launch, facts)
    launch, inputs, facts = open_run(f"{FREEZE}=true", training=[TEXT], validation=[TWO_IMAGES])
    assert not inputs.roles.images.in_training_data and FREEZE in with_idle_image_keys(launch, facts.images).no_effect


def test_on_text_the_keys_for_images_are_reported(open_run):
    keys = [FREEZE, "data.mm_processor_kwargs", "data.image_patch_size", "actor_rollout_ref.rollout.limit_images"]
    given = [f"{key}={value}" for key, value in zip(keys, ["true", "{max_pixels: 300}", 2, 2], strict=True)]
    launch, inputs, facts = open_run(*given, training=[make_row("arithmetic", "<image>", "2")])
    assert inputs.roles.images is None and list(with_idle_image_keys(launch, facts.images).no_effect) == keys
    assert "image_tag_without_image" in [warning.code for warning in facts.warnings]
    launch, _, facts = open_run(*given)
    assert not with_idle_image_keys(launch, facts.images).no_effect


def test_an_image_column_that_no_row_has_is_reported(open_run):
    launch, _, facts = open_run("data.image_key=pictures", training=[TEXT])
    assert list(with_idle_image_keys(launch, facts.images).no_effect) == ["data.image_key"]


def test_a_placeholder_is_refused_in_a_file_without_images(open_run):
    with pytest.raises(UserError, match=r"test\.parquet, row 0 .* may stand only for an image"):
        open_run(validation=[make_row("arithmetic", "<|image_pad|>", "2")])


@pytest.mark.parametrize(
    ("override", "cause"),
    [("rollout.name=sglang", "not supported on SGLang"), ("rollout.limit_images=1", "limit_images is 1")],
)
def test_a_row_that_the_engine_cannot_take_is_named(open_run, override, cause):
    with pytest.raises(UserError, match=rf"train\.parquet, row 1 .*{cause}"):
        open_run(override)


def test_a_dry_run_refuses_sglang_where_the_launch_names_its_images():
    with pytest.raises(UserError, match="not supported on SGLang"):
        launch_of("rollout.name=sglang", "data.image_key=images")
    assert launch_of("rollout.name=sglang", "data.image_key=images", "data.video_key=videos")  # verl's whole config


def test_a_text_model_and_a_reward_model_are_refused(open_run, model_path, tmp_path):
    with pytest.raises(UserError, match=r"row 1 .* is a llama model"):
        open_run(f"model.path={model_path()}")
    config = Path(save_model(tmp_path / "judge")) / "config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"architectures": ["LlamaForSequenceClassification"]})
    )
    with pytest.raises(UserError, match=r"row 1 .* a reward model reads only text"):
        open_run("reward.reward_model.enable=true", f"reward.reward_model.model_path={config.parent}")


@pytest.mark.parametrize("role", [taught_by, lambda path: [f"critic.model.path={path}"]], ids=["teacher", "critic"])
def test_another_model_must_process_images_as_the_policy_does(open_run, tmp_path, role):
    other = save_image_model(tmp_path / "other", "qwen3_5")
    assert open_run(*role(other))[1].roles.images
    file = Path(other) / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"max_pixels": 100}))
    with pytest.raises(UserError, match="has size="):
        open_run(*role(other))
    assert open_run(*role(other), "data.mm_processor_kwargs.max_pixels=200")[1].roles.images
    text_model = save_model(tmp_path / "text", tokenizer=make_image_tokenizer("qwen3_vl"))
    with pytest.raises(UserError, match=r"must read too.* is a llama model"):
        open_run(*role(text_model))
