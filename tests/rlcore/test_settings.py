from pathlib import Path

import pytest

from rlcore.errors import UserError
from rlcore.settings import limits
from rlcore.settings.keys import schema_fields
from rlcore.settings.overrides import force_overrides
from rlcore.settings.parse import parse_launch
from rlcore.settings.reference import reference
from rlcore.settings.verl_keys import NO_EFFECT, NOT_SUPPORTED, OTHER_SPELLINGS, look_up
from tests.support.settings import launch_of, settings_of
from trainer.plan import engine as plan_engine
from trainer.plan.describe import describe_plan, total_steps

OVERLONG = "reward.overlong_buffer={enable: true, len: 64}"
REWARD_MODEL = "reward.reward_model={enable: true, model_path: judge}"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train_batch_sise=8", "Did you mean data.train_batch_size?"),
        ("actor.lr=1e-5", "Did you mean actor_rollout_ref.actor.optim.lr?"),
        ("trainr.seed=null", "Did you mean trainer.seed?"),
        ("model.lora.rank=8", "rank=8 is not supported: LoRA takes lora_rank"),
        ("actor.strategy=megatron", "training is by FSDP2. Leave it out, or set it to fsdp"),
        ("rollout.multi_turn.interaction_config_path=a.yaml", "removed interactions"),
        ("rollout.multi_turn.format=hermez", "Did you mean hermes"),
        ("algorithm.adv_estimator=spin", "adv_estimator=spin is not supported"),
        ("actor.policy_loss.loss_mode=gsp0", "Did you mean gspo?"),
        ("reward.default=maths", "Did you mean math?"),
        ("rollout.reward_weight_mode=x", "not a setting. If it is from a fork"),
        ("critic.optim.lrr=1", "Did you mean critic.optim.lr?"),
        ("trainer.of_a_fork=1", "from a fork of verl"),
        ("trainer.default_local_dir=''", "at least 1 character"),
        ("data=3", "data is a section"),
        ("data.train_batch_size=0", "data.train_batch_size=0: it must be greater than 0"),
        ("data.train_batch_size=many", "data.train_batch_size=many: it must be a valid integer"),
        ("actor.optim.lr=.nan", "finite"),
        ("actor.fsdp_config.fsdp_size=0", "-1 for all"),
        ("rollout.name=other", "it must be 'native', 'vllm' or 'sglang'"),
        ("trainer.project_name=${trainer.nothing}", "trainer.nothing"),
    ],
)
def test_a_bad_setting_is_named(override, words):
    with pytest.raises(UserError) as raised:
        launch_of(override)
    assert words in str(raised.value)


def test_a_key_without_its_first_section_is_taken_for_the_actors_and_not_the_critics():
    with pytest.raises(UserError, match=r"Did you mean actor_rollout_ref\.model\.lora_rank"):
        parse_launch({"model": {"lora_rank": 8}}, ["model.lora_rank"])


def test_every_fault_is_told_at_once():
    with pytest.raises(UserError, match=r"(?s)data\.shufle.*trainer\.nnodes"):
        launch_of("data.shufle=true", "trainer.nnodes=0")


def test_null_means_the_default():
    assert settings_of("actor.optim=null", "algorithm=null", "data.max_prompt_length=null") == settings_of()
    assert settings_of("trainer.rollout_data_dir=null").trainer.rollout_data_dir is None


def test_values_may_refer_to_defaults():
    settings = settings_of("actor.ppo_mini_batch_size=${data.train_batch_size}", "trainer.experiment_name=7")
    assert settings.actor_rollout_ref.actor.ppo_mini_batch_size == 1024
    assert settings.trainer.rollout_data_dir == "checkpoints/verl_examples/7/rollouts"


def test_clip_ratio_sets_the_bounds_that_are_not_given():
    actor = settings_of("actor.clip_ratio=0.1", "actor.clip_ratio_high=0.3").actor_rollout_ref.actor
    assert actor.clip_bounds == (0.1, 0.3)


def test_verls_other_keys_act_or_are_reported():
    launch = launch_of("actor.optim.warmup_style=cosine", "model.use_remove_padding=true")
    assert launch.settings.actor_rollout_ref.actor.optim.lr_scheduler_type == "cosine"
    assert list(launch.no_effect) == ["actor_rollout_ref.model.use_remove_padding"]
    keys = set(schema_fields())
    assert all(any(f"{key}.".startswith(f"{new}.") for key in keys) for new in OTHER_SPELLINGS.values())
    assert not [key for key in keys if look_up(OTHER_SPELLINGS | NO_EFFECT | NOT_SUPPORTED, key)]


def test_a_refused_key_passes_with_a_value_that_asks_for_nothing():
    assert (
        settings_of("model.lora_rank=0", "algorithm.filter_groups=null", "reward_model.enable=false") == settings_of()
    )


def test_the_reward_keys_of_every_version_mean_the_same():
    old = ["custom_reward_function={path: r.py, reward_kwargs: {a: 1}}", "reward_model.reward_manager=batch"]
    new = ["reward.custom_reward_function={path: r.py, reward_kwargs: {a: 1}}", "reward.reward_manager.name=batch"]
    assert settings_of(*old) == settings_of(*new)
    assert settings_of(*new).custom_reward_function.reward_kwargs == {"a": 1}


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["rollout.tensor_model_parallel_size=2"], "actor_rollout_ref.rollout.tensor_model_parallel_size"),
        (["actor.kl_loss_coef=0.1"], "actor_rollout_ref.actor.kl_loss_coef"),
        (["rollout.val_kwargs.top_p=0.9"], "actor_rollout_ref.rollout.val_kwargs.top_p"),
        (["reward.default=math", "custom_reward_function.path=r.py"], "reward.default"),
        (["trainer.logger=[console,mlflow]"], "trainer.logger=mlflow"),
    ],
)
def test_a_setting_that_is_idle_in_this_launch_is_reported(overrides, key):
    assert list(launch_of(*overrides).no_effect) == [key]


@pytest.mark.parametrize(
    ("overrides", "codes"),
    [
        (["algorithm.kl_ctrl.kl_coef=0.001", "actor.entropy_coeff=0"], ["unused_kl_coef"]),
        (["algorithm.kl_ctrl.kl_coef=0.001"], ["unused_kl_coef", "old_verl_defaults"]),
        (["algorithm.kl_ctrl.kl_coef=0.01", "actor.use_kl_loss=true"], ["old_verl_defaults"]),
        (["algorithm.kl_ctrl.kl_coef=0.01", "algorithm.use_kl_in_reward=false"], ["unused_kl_coef"]),
        (["algorithm.kl_ctrl.kl_coef=0.01", "algorithm.use_kl_in_reward=true"], []),
        (["algorithm.kl_ctrl.kl_coef=0", "actor.entropy_coeff=0"], []),
        (["actor.fsdp_config.grad_offload=false"], ["old_verl_defaults"]),
        (["actor.clip_ratio=0.1"], ["ambiguous_clip_ratio"]),
        ([OVERLONG, "reward.reward_manager.name=naive"], ["overlong_penalty_without_dapo"]),
        ([OVERLONG, "reward.reward_manager.name=dapo"], []),
        ([REWARD_MODEL, "custom_reward_function.path=r.py"], ["reward_function_only_logged"]),
        ([REWARD_MODEL, "custom_reward_function.path=r.py", "reward.weights={reward_model: 1, accuracy: 1}"], []),
        (["data.gen_batch_size=2048"], ["unused_gen_batch_size"]),
        (["actor.fsdp_config.model_dtype=bf16"], ["unused_model_dtype"]),
        (["rollout.val_kwargs.temperature=0.6"], ["ambiguous_validation_sampling"]),
        (["rollout.val_kwargs.temperature=0.6", "rollout.val_kwargs.do_sample=true"], []),
        (["data.max_response_length=64", "rollout.response_length=32"], ["conflicting_aliases"]),
    ],
)
def test_a_launch_that_meant_something_else_is_warned_of(overrides, codes):
    assert [warning.code for warning in launch_of(*overrides).warnings] == codes


def test_of_two_spellings_the_command_lines_last_counts():
    given = {"data": {"trust_remote_code": True}, "actor_rollout_ref": {"model": {"trust_remote_code": False}}}
    old, new = "data.trust_remote_code", "actor_rollout_ref.model.trust_remote_code"
    launches = [parse_launch(given, keys) for keys in ([], [new], [new, old], [old, new])]
    assert [each.settings.actor_rollout_ref.model.trust_remote_code for each in launches] == [True, False, True, False]


def test_a_key_under_a_setting_is_refused():
    with pytest.raises(UserError, match=r"Did you mean data\.train_files"):
        force_overrides(["data.train_files.x=1"])


def test_plus_signs_make_no_difference():
    given = ["a.b=1", "+a.c=[x,y]", "++a.d='1+1'", "~a.e", "hydra.verbose=true"]
    assert force_overrides(given) == ["++a.b=1", "++a.c=[x,y]", "++a.d='1+1'", "~a.e", "hydra.verbose=true"]


def test_ordinary_paths_need_no_quotes():
    given = ["a=~/data/x.parquet", "b=[~/a, 'b']", "c=runs/lr=1 (é)"]
    assert force_overrides(given) == ["++a='~/data/x.parquet'", "++b=['~/a','b']", "++c='runs/lr=1 (é)'"]


@pytest.mark.parametrize("text", ["data.shuffle", "a=[b", "a='b"])
def test_an_unreadable_argument_is_named(text):
    with pytest.raises(UserError, match="Cannot read the argument"):
        force_overrides([text])


def test_the_docs_are_those_of_the_schema():
    assert all(field.description for field in schema_fields().values())
    assert (Path(__file__).parents[2] / "docs/settings.md").read_text() == reference(), "run make docs"


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("algorithm.adv_estimator=gae", "needs a critic. Set critic.model.path"),
        ("critic.model.path=m critic.enable=false", "critic.enable is false"),
        ("algorithm.adv_estimator=grpo_passk", "n is 1"),
        ("algorithm.filter_groups.enable=true", "would drop every group"),
        ("algorithm.filter_groups.enable=true rollout.n=2 data.gen_batch_size=8", "below data.train_batch_size"),
        ("algorithm.cut_off.mask=true rollout.ignore_eos=true", "nothing to train on"),
        ("algorithm.use_pf_ppo=true", "only works with adv_estimator=gae"),
        ("reward_model.enable=true", "set reward.reward_model.model_path"),
        ("reward.weights.reward_model=1", "needs reward.reward_model.enable"),
        ("reward_model.enable=true reward_model.model.path=m reward.weights.format=1", "leaves out the reward model"),
        ("reward_model.overlong_buffer.enable=true", "every response would be penalised"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        launch_of(*overrides.split())


@pytest.mark.parametrize(
    ("key", "switch"),
    [
        ("critic.optim.lr=1e-4", "critic.model.path=m"),
        ("algorithm.lam=0.9", "critic.model.path=m"),
        ("model.lora_alpha=8", "model.lora_rank=4"),
        ("actor.tau_pos=2", "actor.policy_loss.loss_mode=sapo"),
        ("trainer.profile_operators=true", "trainer.profile_steps=[2]"),
        ("algorithm.kl_penalty=abs", "algorithm.use_kl_in_reward=true"),
        ("algorithm.rollout_correction.rollout_is_threshold=3", "algorithm.rollout_correction.rollout_is=token"),
    ],
)
def test_the_key_of_a_feature_is_idle_until_that_is_on(key, switch):
    assert [name.endswith(key.partition("=")[0]) for name in launch_of(key).no_effect] == [True]
    assert not launch_of(key, switch).no_effect


def test_the_critic_follows_the_actor_where_it_is_not_set():
    settings = settings_of("critic.model.path=m", "actor.ppo_mini_batch_size=7", "critic.ppo_epochs=2")
    critic = settings.critic_like_actor
    assert settings.uses_critic and (critic.ppo_mini_batch_size, critic.ppo_epochs, critic.optim.lr) == (7, 2, 1e-5)


def test_a_sweep_over_either_seed_changes_the_samples():
    launches = [[], ["trainer.seed=1"], ["rollout.seed=1"], ["rollout.seed=2"], ["rollout.seed=2", "trainer.seed=1"]]
    seeds = [settings_of(*overrides).sampling_seed for overrides in launches]
    assert seeds[:2] == [0, 1] and len(set(seeds)) == len(seeds)


def test_verl_0_5s_name_for_importance_weights():
    correction = settings_of("actor.tis_imp_ratio_cap=5").correction
    assert (correction.rollout_is, correction.rollout_is_threshold) == ("token", 5)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("rollout.n=1000000", "rollout.n=1000000 is over the limit of 16,384"),
        ("rollout.n=4096 data.train_batch_size=4096", "4,096 x 4,096 samples"),
        ("rollout.n=8 actor_rollout_ref.hybrid_engine=false pipeline.max_lag=9999", "pipeline.max_generating"),
        ("rollout.n=8 algorithm.filter_groups.enable=true data.gen_batch_size=999999", "data.gen_batch_size x"),
        ("data.val_files=a rollout.val_kwargs.n=1000000", "over the limit"),
        ("data.train_batch_size=1e9", "over the limit"),
        ("data.max_response_length=1000000000", "over the limit"),
        ("trainer.total_training_steps=1000000000000", "over the limit"),
        ("trainer.total_epochs=1000000000000", "over the limit"),
        ("trainer.nnodes=1000000", "over the limit"),
        ("trainer.n_gpus_per_node=1000", "over the limit"),
        ("actor.ppo_epochs=1000000", "over the limit"),
        ("model.lora_rank=1000000", "over the limit"),
        ("reward.num_workers=100000", "over the limit"),
        ("reward.max_concurrency=100000000", "over the limit"),
        ("reward.timeout_seconds=1e300", "over the limit"),
        pytest.param(f"actor.optim.lr_warmup_steps={10**400}", "over the limit", id="400 digits"),
    ],
)
def test_a_size_that_would_hang_or_exhaust_memory_is_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        launch_of(*overrides.split())


def test_the_largest_real_launches_are_within_the_limits():
    sizes = ["data.train_batch_size=8192", "rollout.n=64", "data.max_response_length=1048576", "trainer.nnodes=1024"]
    never = ["trainer.save_freq=10000000000", "trainer.total_epochs=1000000000", "trainer.total_training_steps=100000"]
    assert settings_of(*sizes, *never, "data.val_files=a", "rollout.val_kwargs.n=4096").trainer.nnodes == 1024


def test_sizes_that_depend_on_the_data_have_limits_too():
    with pytest.raises(UserError, match="1,000,000,000 steps"):
        total_steps(settings_of("trainer.total_epochs=1000000", "data.train_batch_size=1"), training_prompts=1000)
    with pytest.raises(UserError, match="5,000 prompts x 1,024 samples"):
        limits.check_validation_size(settings_of("rollout.val_kwargs.n=1024"), prompts=5000)


def test_the_reference_states_every_limit():
    assert set(limits.LIMITS) <= set(schema_fields())
    assert reference().count(" At most ") == len(limits.LIMITS) + 1  # the last is the heading of the table of limits


@pytest.mark.parametrize(
    "argument",
    [
        pytest.param("reward.reward_kwargs.a=" + "[" * 900 + "]" * 900, id="deep list"),
        pytest.param("reward.reward_kwargs.a=" + "{a:" * 900 + "1" + "}" * 900, id="deep dict"),
        pytest.param("reward.reward_kwargs" + ".a" * 400 + "=1", id="deep key"),
        pytest.param("a" * 5000 + "=1", id="long key"),
        pytest.param("data.system_prompt=" + "a" * 120_000, id="long value"),
        pytest.param("trainer.seed=range(1000000000)", id="long sweep"),
    ],
)
def test_an_argument_that_is_too_deep_or_too_long_is_refused_in_a_line(argument):
    with pytest.raises(UserError, match="limit") as raised:
        force_overrides([argument])
    assert len(str(raised.value)) < 400


def test_a_file_of_settings_that_is_too_deep_or_too_large_is_refused():
    deep = large = "x"
    for _ in range(900):
        deep = {"a": deep}
    for _ in range(6):
        large = [large] * 7  # as YAML's aliases would
    for value in (deep, large):
        with pytest.raises(UserError, match="which is the limit"):
            parse_launch({"reward": {"reward_kwargs": {"a": value}}})


def test_max_model_len_may_be_under_the_two_length_limits_together():
    launch = launch_of("rollout.max_model_len=600")
    assert "once it and its prompt have 600 tokens, which leaves 88 after a prompt of 512" in describe_plan(launch)
    assert launch.settings.actor_rollout_ref.rollout.fit_sequence(1024) == 600
    assert "max_model_len" not in describe_plan(launch_of("rollout.max_model_len=1024"))


def test_max_model_len_is_refused_only_if_a_prompt_of_the_data_fills_it():
    settings = settings_of("rollout.max_model_len=100")
    plan_engine.check_room_to_respond(settings, [20, 99])
    with pytest.raises(UserError, match="longest prompt, which has 100 tokens"):
        plan_engine.check_room_to_respond(settings, [20, 100])


@pytest.mark.parametrize(
    ("placeholder", "switch"),
    [
        ("critic.optim.lr=???", "critic.model.path=m"),
        ("critic.ppo_mini_batch_size=0", "critic.model.path=m"),
        ("critic.ppo_epochs=1000000", "critic.model.path=m"),
        ("critic.strategy=megatron", "critic.model.path=m"),
        ("critic.optim=none", "critic.model.path=m"),
        ("critic.optim.betas=[2,3]", "critic.model.path=m"),
        ("critic.model.fsdp_config.dtype=float16", "critic.model.path=m"),
        ("reward_model.model.path=${oc.env:NOT_SET_ANYWHERE}", "reward_model.enable=true"),
        ("reward_model.model.path=''", "reward_model.enable=true"),
        ("reward_model.max_length=-1", "reward_model.enable=true"),
        ("reward_model.model.external_lib=my_lib", "reward_model.enable=true"),
        ("reward_model.overlong_buffer.len=0", "reward.overlong_buffer.enable=true"),
        ("algorithm.filter_groups.max_num_gen_batches=none", "algorithm.filter_groups.enable=true"),
        ("data.gen_batch_size=-1", "algorithm.filter_groups.enable=true"),
        ("algorithm.kl_ctrl.type=none", "algorithm.use_kl_in_reward=true"),
        ("actor.kl_loss_type=none", "actor.use_kl_loss=true"),
        ("ref.fsdp_config.fsdp_size=0", "actor.use_kl_loss=true"),
        ("model.lora_alpha=0", "model.lora_rank=8"),
        ("model.target_modules=false", "model.lora_rank=8"),
        ("rollout.engine_kwargs.vllm.block_size=???", "rollout.name=vllm"),
        ("rollout.val_kwargs.top_p=0", "data.val_files=a"),
        ("trainer.resume_from_path=???", "trainer.resume_mode=resume_path"),
    ],
)
def test_a_placeholder_is_refused_only_once_its_section_is_on(placeholder, switch):
    key = placeholder.partition("=")[0]
    launch = launch_of(placeholder)
    assert [name.endswith(key) for name in launch.no_effect] == [True]
    with pytest.raises(UserError, match=key.rpartition(".")[2]):
        launch_of(placeholder, switch)


@pytest.mark.parametrize(
    "override", ["actor.megatron.tensor_model_parallel_size=2", "rollout.multi_turn.max_assistant_turns=5"]
)
def test_the_keys_of_a_feature_that_is_never_on_have_no_effect(override):
    assert list(launch_of(override).no_effect) == [f"actor_rollout_ref.{override.partition('=')[0]}"]


@pytest.mark.parametrize("override", ["critic.optim.lrr=???", "reward_model.enable=???", "critic.model.path=???"])
def test_a_misspelt_key_or_a_placeholder_for_the_switch_itself_is_refused(override):
    with pytest.raises(UserError, match=override.partition("=")[0]):
        launch_of(override)


def test_a_critics_path_may_be_a_placeholder_under_another_estimator():
    assert "critic.model.path" in launch_of("critic.model.path=???", "algorithm.adv_estimator=grpo").no_effect
