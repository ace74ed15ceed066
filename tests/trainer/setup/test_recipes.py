import re

import pytest
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf

from rlcore.settings.overrides import RECIPES, register_schema
from rlcore.settings.parse import parse_launch
from tests.support.settings import launch_of
from trainer.plan.describe import describe_plan, plan_warnings

BYPASS = "algorithm.rollout_correction.bypass_mode=true"
PLANS = {
    "quickstart": "on collapse: warn and continue",
    "quickstart_distillation": "distillation by forward_kl_topk over the teacher's top 32, token-mean, no task rewards",
    "quickstart_images": "20 prompts x 8 samples",
    "qwen3_gsm8k_grpo": "13 updates a step",
    "grpo": "GRPO, ratio clipped to [0.8, 1.2], token-mean, low_var_kl loss 0.001",
    "dr_grpo": "seq-mean-token-sum-norm, no KL term",
    "dapo": "groups that tie on acc are replaced, from at most 5,120 prompts a step; a penalty grows to 1",
    "gspo": "gspo loss, ratio clipped to [0.9997, 1.0004]",
    "remax": "a greedy answer to each prompt",
    "rloo": "kl in the reward 0.001",
    "ppo": "Critic      Qwen/Qwen2.5-1.5B-Instruct; learning rate 1e-05; 4 updates a step",
    "lora": "with LoRA of rank 32",
    "qwen25_math_remax": "3 workers for generation and 1 for training; weights are sent after every step",
    "qwen25_math_r1": "sampled up to 3 times; truncated samples are masked and get reward 0",
}
WARNINGS = {
    "qwen25_math_r1": [
        "no_length_penalty",
        "many_updates_per_batch",
        "validation_length_mismatch",
    ]
}


@pytest.mark.parametrize("name", PLANS)
def test_a_recipe_has_no_idle_key_and_its_plan_says_what_it_does(name):
    register_schema()
    with initialize_config_dir(str(RECIPES), version_base="1.3"):
        launch = parse_launch(OmegaConf.to_container(compose(name)))
    plan = describe_plan(launch)
    assert PLANS[name] in plan and not launch.no_effect
    assert [warning.code for warning in plan_warnings(launch)] == WARNINGS.get(name, [])


def test_the_pipelined_remax_recipe_keeps_the_loss_of_the_run_that_it_repeats():
    register_schema()
    with initialize_config_dir(str(RECIPES), version_base="1.3"):
        settings = parse_launch(OmegaConf.to_container(compose("qwen25_math_remax"))).settings
    assert settings.algorithm.rollout_correction.bypass_mode and settings.correction.rollout_is is None


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("pipeline.partial_rollouts=true", "token-mean, token importance weights up to 2, no KL"),
        ("pipeline.partial_rollouts=true pipeline.max_lag=0", "token-mean, no KL"),
        (f"pipeline.partial_rollouts=true {BYPASS}", "token-mean, against the sampler's log-probs, no KL"),
        (
            "actor.tis_imp_ratio_cap=3 algorithm.rollout_correction.rollout_is_batch_normalize=true",
            "token importance weights up to 3, divided by their mean",
        ),
    ],
)
def test_the_plan_names_the_rollout_correction_in_effect(overrides, words):
    assert words in " ".join(describe_plan(launch_of(*overrides.split())).split())


@pytest.mark.parametrize(
    ("overrides", "options"),
    [
        ("rollout.top_p=0.8 rollout.repetition_penalty=1.1", ["top_p=0.8 and repetition_penalty=1.1"]),
        ("rollout.name=sglang rollout.top_k=50", ["top_k=50"]),
        ("rollout.name=sglang rollout.top_p=0.8", []),
        ("rollout.top_p=0.8 rollout.replay_sampling=false", []),
        ("rollout.temperature=0.7", []),
    ],
)
def test_the_plan_says_when_the_loss_uses_the_sampled_distribution(overrides, options):
    plan = " ".join(describe_plan(launch_of(*overrides.split())).split())
    assert re.findall(r"on the distribution that is sampled with ([^,]+),", plan) == options
