"""Which warnings a launch gets before training. Those about verl's keys are in tests/rlcore/test_settings.py."""

import re

import pytest

from rlcore.data.records import make_row
from rlcore.settings.engines import TESTED_VERSIONS
from tests.support.inputs import inputs_of
from tests.support.settings import launch_of, write_rows
from trainer.plan.describe import describe_plan, plan_warnings
from trainer.plan.engine import version_warnings
from trainer.plan.facts import gather_facts
from workers.cluster.devices import Devices

PARTIAL = "pipeline.partial_rollouts=true"
NO_REPLAY = "rollout.replay_sampling=false"
BYPASS = "algorithm.rollout_correction.bypass_mode=true"
BATCH_REWARD = "custom_reward_function.path=r.py reward.reward_manager.name=batch"
NO_SAVES = "trainer.save_freq=-1 trainer.autosave_minutes=0"

CHAT = make_row("arithmetic", "1+1", "2", chat=True)
WITH_SYSTEM = CHAT | {"prompt": [{"role": "system", "content": "s"}, *CHAT["prompt"]]}


def check(warnings, expected):
    """`expected` has each code, with the numbers and keys that its text must name, separated by spaces."""
    assert [warning.code for warning in warnings] == list(expected)
    for warning in warnings:
        for value in expected[warning.code].split():
            assert re.search(rf"\b{re.escape(value)}\b", warning.text), (value, warning.text)


@pytest.fixture
def real_run_warnings(tmp_path, model_path):
    def real_run_warnings(row, *overrides):
        """Returns the warnings of a run on four copies of the row."""
        launch = launch_of(
            f"model.path={model_path()}",
            f"data.train_files={write_rows(tmp_path, [row] * 4)}",
            "data={train_batch_size: 4, max_prompt_length: 16, max_response_length: 8}",
            "rollout.n=4",
            *overrides,
        )
        facts = gather_facts(launch.settings, inputs_of(launch.settings), Devices("cpu", 1, 1))
        return plan_warnings(launch, facts)

    return real_run_warnings


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", {}),
        ("actor.ppo_mini_batch_size=1 data.train_batch_size=8", {"few_prompts": "1 actor.ppo_mini_batch_size"}),
        ("data.train_batch_size=3", {"few_prompts": "3 data.train_batch_size"}),
        ("rollout.n=1", {"group_size_one": "GRPO rollout.n"}),
        ("rollout.n=1 algorithm.adv_estimator=rloo", {"group_size_one": "RLOO"}),
        ("rollout.n=1 algorithm.adv_estimator=remax", {}),
        ("actor.ppo_mini_batch_size=32", {"many_updates_per_batch": "32 actor.ppo_mini_batch_size"}),
        ("actor.ppo_epochs=3", {"many_updates_per_batch": "12 actor.ppo_epochs"}),
        ("model.path=Qwen/Qwen2.5-1.5B actor.optim.lr=5e-6", {"high_learning_rate": "5e-06 1e-06 1,500"}),
        ("model.path=HuggingFaceTB/SmolLM2-135M-Instruct actor.optim.lr=2e-5", {}),
        ("model.path=mine actor.optim.lr=1e-3", {"high_learning_rate": "100"}),
        ("model.lora_rank=8", {"low_lora_learning_rate": "actor.optim.lr"}),
        ("rollout.top_p=0.95 rollout.top_k=50 rollout.repetition_penalty=1.1", {}),
        ("rollout.name=vllm rollout.top_p=0.8 rollout.repetition_penalty=1.1", {}),
        ("rollout.name=sglang rollout.top_p=0.8 rollout.top_k=50 rollout.repetition_penalty=1.1", {}),
        ("rollout.name=sglang rollout.top_p=0.8", {"off_policy_sampling": "SGLang rollout.top_k=1024"}),
        ("rollout.top_k=2000", {"off_policy_sampling": "top_k=2000"}),
        ("rollout.name=vllm rollout.top_p=0.8 rollout.top_k=2000", {"processed_logprobs": "vllm top_k"}),
        ("rollout.top_k=1000 data.max_response_length=4096", {"large_kept_sets": "top_k=1000 GiB"}),
        (f"{NO_REPLAY} rollout.top_p=0.95", {"off_policy_sampling": "top_p=0.95"}),
        (
            f"{NO_REPLAY} rollout.name=vllm rollout.top_p=0.8",
            {"processed_logprobs": "vllm top_p", "off_policy_sampling": ""},
        ),
        (f"{NO_REPLAY} rollout.name=sglang rollout.top_p=0.8", {"off_policy_sampling": ""}),
        (
            f"{NO_REPLAY} rollout.name=sglang rollout.repetition_penalty=1.1",
            {"processed_logprobs": "sglang repetition_penalty", "off_policy_sampling": "repetition_penalty=1.1"},
        ),
        ("algorithm.cut_off.mask=true", {"no_length_penalty": "reward.overlong_buffer.enable"}),
        ("algorithm.cut_off.mask=true algorithm.reward_discount=0.999", {}),
        ("algorithm.cut_off.zero_reward=true reward.outcomes.finished.wrong=-1", {}),
        ("actor.use_kl_loss=true algorithm.use_kl_in_reward=true", {"double_kl_penalty": ""}),
        ("actor.policy_loss.loss_mode=gspo", {"wide_gspo_clip_range": "clip_ratio_low=0.0003"}),
        ("critic.model.path=m trainer.critic_warmup=9 trainer.total_training_steps=5", {"long_critic_warmup": "9 5"}),
        (BATCH_REWARD, {}),
        (
            "algorithm.adv_estimator=gdpo algorithm.gdpo_reward_keys=acc algorithm.cut_off.zero_reward=true",
            {"outside_gdpo": "algorithm.cut_off.zero_reward"},
        ),
        (f"{BATCH_REWARD} {PARTIAL}", {"batch_reward_in_pipeline": "reward.reward_manager.name=naive"}),
        (f"actor.policy_loss.loss_mode=gpg {PARTIAL}", {}),
        (f"actor.policy_loss.loss_mode=gpg {PARTIAL} {BYPASS}", {"uncorrected_staleness": "bypass_mode=false"}),
        ("rollout.val_kwargs.n=4", {"identical_validation_samples": "4 val_kwargs.do_sample"}),
        ("data.val_files=v rollout.val_kwargs.max_tokens=4096", {"validation_length_mismatch": "4,096 512"}),
        (f"{NO_SAVES} trainer.total_training_steps=1000", {"no_checkpoints": "trainer.save_freq"}),
        (
            f"{NO_SAVES} health.action=rollback trainer.total_epochs=1",
            {"rollback_without_checkpoints": "trainer.save_freq"},
        ),
        ("trainer.total_training_steps=5 trainer.profile_steps=[3,9]", {"profile_step_out_of_range": "9 5"}),
        ("trainer.total_training_steps=5 trainer.profile_steps=[5]", {}),
        (
            "trainer.val_only=true data.val_files=v rollout.n=1 rollout.val_kwargs.n=4",
            {"identical_validation_samples": ""},
        ),
    ],
)
def test_warnings_about_the_settings(overrides, expected):
    check(plan_warnings(launch_of("trainer.save_freq=2", "rollout.n=4", *overrides.split())), expected)


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        (CHAT, "", {}),
        (CHAT | {"prompt": "1+1"}, "", {"no_chat_template_applied": "4 data.system_prompt"}),
        (WITH_SYSTEM, "data.system_prompt=hi", {"system_prompt_skipped": "4"}),
        (CHAT, "data.val_files=${data.train_files}", {"validation_overlap": "train.parquet"}),
        (CHAT, "data.apply_chat_template_kwargs.enable_thinking=false", {"unused_template_kwargs": "enable_thinking"}),
        (CHAT, "trainer.total_training_steps=31", {"steps_exceed_epochs": "31 30"}),
        (CHAT, "trainer.total_epochs=100 trainer.autosave_minutes=0", {"no_checkpoints": ""}),
        (CHAT, "trainer.total_epochs=100", {}),
        ({"prompt": CHAT["prompt"]}, "custom_reward_function.path=mine.py", {"missing_ground_truth": "4"}),
        (CHAT | {"data_source": "aime2024"}, "", {"dapo_reward_scale": "aime2024 reward.outcomes.finished"}),
        (CHAT | {"data_source": "aime2024"}, "reward.outcomes.finished.wrong=-1", {}),
        (
            make_row("countdown", "1 2", {"numbers": [1, 2], "target": 3}, chat=True),
            "",
            {"countdown_reward_scale": "reward.outcomes.finished"},
        ),
    ],
)
def test_warnings_about_the_data(real_run_warnings, row, overrides, expected):
    check(real_run_warnings(row, *overrides.split()), expected)


@pytest.mark.parametrize(
    ("version", "expected"),
    [
        ("0.1.0", {"untested_engine_version": f"0.1.0 {TESTED_VERSIONS['vllm']}"}),
        (f"{TESTED_VERSIONS['vllm']}+cpu", {}),
    ],
)
def test_an_engine_version_that_was_not_tested(tmp_path, monkeypatch, version, expected):
    rollout = launch_of("rollout.name=vllm").settings.actor_rollout_ref.rollout
    package = tmp_path / f"vllm-{version}.dist-info"
    package.mkdir()
    (package / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")
    with monkeypatch.context() as patch:
        patch.setattr("sys.path", [str(tmp_path)])
        warnings = list(version_warnings(rollout))
    check(warnings, expected)


def test_the_plan_ends_with_each_warning_and_its_code():
    launch = launch_of("rollout.n=1", "actor.clip_ratio=0.1")
    from_a_key, from_the_plan = plan_warnings(launch)
    assert describe_plan(launch).splitlines()[-2:] == [
        f"Warning: {from_a_key.text} [ambiguous_clip_ratio]",
        f"Warning: {from_the_plan.text} [group_size_one]",
    ]
