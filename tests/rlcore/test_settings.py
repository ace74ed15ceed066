from pathlib import Path

import pytest

from rlcore.errors import UserError
from rlcore.settings.overrides import force_overrides
from rlcore.settings.parse import parse_launch, schema_fields
from rlcore.settings.reference import reference
from rlcore.settings.verl_keys import NO_EFFECT, OTHER_SPELLINGS
from tests.support.settings import launch_of, settings_of


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("data.train_batch_sise=8", "Did you mean data.train_batch_size?"),
        ("actor.lr=1e-5", "Did you mean actor_rollout_ref.actor.optim.lr?"),
        ("trainr.seed=null", "Did you mean trainer.seed?"),
        ("trainer.save_freq=5", "there are no checkpoints"),
        ("trainer.default_local_dir=''", "at least 1 character"),
        ("data=3", "data is a section"),
        ("data.train_batch_size=0", "data.train_batch_size=0: it must be greater than 0"),
        ("data.train_batch_size=many", "data.train_batch_size=many: it must be a valid integer"),
        ("actor.optim.lr=.nan", "finite"),
        ("actor.fsdp_config.fsdp_size=0", "-1 for all"),
        ("rollout.name=other", "it must be 'native'"),
        ("trainer.project_name=${trainer.nothing}", "trainer.nothing"),
    ],
)
def test_a_bad_setting_is_named(override, words):
    with pytest.raises(UserError) as raised:
        launch_of(override)
    assert words in str(raised.value)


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
    keys = set(dict(schema_fields()))
    assert set(OTHER_SPELLINGS.values()) <= keys and not keys & {*OTHER_SPELLINGS, *NO_EFFECT}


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
    assert all(field.description for _, field in schema_fields())
    assert (Path(__file__).parents[2] / "docs/settings.md").read_text() == reference(), "run make docs"
