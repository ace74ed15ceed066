"""Public verl launches, with the module's name changed."""

import re
import sys

import pytest
import yaml

from data_prep import gsm8k
from rlcore.errors import UserError
from rlcore.settings.keys import nest_keys
from rlcore.settings.overrides import RECIPES, override_values
from rlcore.settings.parse import parse_launch
from tests.support.engines import SIZES, on
from tests.support.settings import launch_of
from tests.support.shared import shared_data
from tests.support.workers import read_lines
from trainer.plan.describe import describe_plan

EVERY_KEY = "launches/qwen3_1.7b_gsm8k_every_key.args"


def arguments(name):
    return shared_data(name).read_text().splitlines()


def dry_run(launcher, *given, status=0):
    command = [sys.executable, "-m", "trainer.main", *given, "trainer.dry_run=true"]
    return launcher.finish(launcher.spawn(*command), status)


def test_the_recipe_is_the_experiment_of_the_public_launch():
    recipe = yaml.safe_load((RECIPES / "qwen3_gsm8k_grpo.yaml").read_text())
    del recipe["defaults"]
    ours, theirs = parse_launch(recipe), launch_of(*arguments(EVERY_KEY))
    assert not (ours.warnings or ours.no_effect or theirs.warnings)

    def experiment(settings):
        roles = settings.actor_rollout_ref
        layout = {"fsdp_config", "ppo_max_token_len_per_gpu", "ulysses_sequence_parallel_size"}
        actor = roles.actor.model_dump(exclude={*layout, "clip_ratio_low", "clip_ratio_high"})
        sampling = roles.rollout.model_dump(include={"n", "temperature", "top_p", "top_k", "ignore_eos"})
        length = settings.trainer.model_dump(include={"total_epochs", "total_training_steps", "test_freq"})
        reward = settings.reward.reward_model.enable, settings.reward.model_dump(exclude={"reward_model"})
        rest = [settings.data, settings.algorithm, reward, roles.model.path, roles.actor.clip_bounds]
        return actor, sampling, length, roles.rollout.val_kwargs.greedy, rest

    assert experiment(ours.settings) == experiment(theirs.settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "refused"),
    [
        ("01", ""),
        ("02", ""),
        ("04", "val_temperature n_val checkpoints_dir"),
        ("07", "debug dyn_sampling_polaris"),
        ("08", "prompt_template_type"),
        ("11", ""),
        ("12", "use_boxed_suffix_prompt max_new_tokens"),
        (
            "13",
            "log_prob_top_k top_k_strategy reward_weight_mode teacher_temperature grpo_outcome_weight is_plot dtype",
        ),
        ("14", ""),
        ("qwen3_1.7b_gsm8k_every_key", ""),
    ],
)
def test_a_launch_is_refused_only_for_a_forks_keys(launcher, name, refused):
    output = dry_run(launcher, *arguments(f"launches/{name}.args"), status=2 if refused else 0)
    named = re.findall(r"^(?:Error: )?[\w.]+\.(\w+)[= ]", output, re.MULTILINE) if refused else []
    assert set(named) == set(refused.split()), output


def test_verls_examples_are_accepted():
    examples = sorted(shared_data("launches/verl_examples").glob("*.args"))
    assert examples
    for example in examples:
        given = override_values(example.read_text().splitlines())
        if "data.image_key" in given and given["actor_rollout_ref.rollout.name"] == "sglang":
            with pytest.raises(UserError, match="images are not supported on SGLang"):
                parse_launch(nest_keys(given), list(given))
            continue
        launch = parse_launch(nest_keys(given), list(given))
        assert not [key for key in launch.no_effect if re.search("image|mm_proc|vision|ulysses", key)], example.name
        assert f"{given['data.train_batch_size']:,} prompts" in describe_plan(launch, None), example.name


def test_sapos_temperatures_may_stand_under_policy_loss():
    launch = launch_of("actor.policy_loss={loss_mode: sapo, tau_pos: 2, tau_neg: 3}")
    actor = launch.settings.actor_rollout_ref.actor
    assert (actor.tau_pos, actor.tau_neg) == (2, 3) and not launch.no_effect


@pytest.mark.parametrize(
    "overrides",
    [
        ["actor.policy_loss.rollout_correction={loss_type: reinforce, rollout_is: token}"],
        [
            "algorithm.rollout_correction={bypass_mode: true, loss_type: reinforce, rollout_is: token}",
            "actor.policy_loss.rollout_correction=${algorithm.rollout_correction}",
        ],
    ],
)
def test_bypass_mode_may_be_named_as_the_loss(overrides):
    plain = launch_of("algorithm.rollout_correction={bypass_mode: true, loss_type: reinforce, rollout_is: token}")
    assert launch_of("actor.policy_loss.loss_mode=bypass_mode", *overrides).settings == plain.settings


@pytest.mark.slow
@pytest.mark.parametrize("engine", [pytest.param(None, id="native"), on("vllm")])
def test_the_launch_with_every_key_trains(launcher, model_path, tmp_path, monkeypatch, engine):
    pytest.importorskip("wandb")
    source = ["--local_dataset_path", str(shared_data("gsm8k")), "--local_dir", str(tmp_path / "data/gsm8k")]
    monkeypatch.setattr(sys, "argv", ["gsm8k", *source])
    gsm8k.main()
    launcher.environment["WANDB_MODE"] = "offline"
    launcher.settings = arguments(EVERY_KEY)
    sizes = ["data.train_batch_size=4", "data.max_prompt_length=240", "data.max_response_length=16"]
    sizes += ["data.val_max_samples=8", "trainer.total_training_steps=2"]
    sizes += [] if engine else ["rollout.name=native"]
    model = f"model.path={model_path(**SIZES)}"
    output = launcher.run(model, "trainer.default_local_dir=run", "trainer.device=cpu", *sizes)
    assert f"Engine      {'vllm' if engine else 'native'}" in output
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert ["val-core/openai/gsm8k/acc/mean@1" in line for line in lines] == [True, False, True]
    assert "actor/kl_loss" in lines[2] and list(tmp_path.glob("run/wandb/offline-run-*"))
    launcher.assert_no_process_is_left()


@pytest.mark.slow
def test_verls_ways_to_name_a_config(launcher, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/grpo.yaml").write_text(
        "hydra: {searchpath: ['file://verl/trainer/config']}\n"
        "defaults: [ppo_trainer, _self_]\n"
        "data: {train_batch_size: 77, return_raw_chat: true}\n"
    )
    assert "77 prompts" in dry_run(launcher, "--config-path", "mine", "--config-name=grpo")
    assert "77 prompts" in dry_run(launcher, f"--config-path={tmp_path}/mine", "--config-name=grpo")
    assert "1,024 prompts" in dry_run(launcher, "--config-path=config", "--config-name=ppo_trainer.yaml")
    assert "no Megatron" in dry_run(
        launcher, "--config-path=config", "--config-name=ppo_megatron_trainer.yaml", status=2
    )
