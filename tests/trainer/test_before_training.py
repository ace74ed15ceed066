"""The checks, the plan, the run folder and the console: all that needs no worker."""

import os

import pytest
import yaml
from transformers import T5Config

from rlcore.errors import UserError
from rlcore.settings.parse import parse_launch
from tests.support.models import make_model
from tests.support.settings import launch_of, settings_of, sums, write_rows
from trainer.console import Console
from trainer.plan import Findings, check_sharding, describe_plan
from trainer.preflight import open_inputs
from trainer.run_folder import RunFolder


@pytest.fixture
def check(tmp_path, model_path):
    sizes = ["data.train_batch_size=3", "data.max_prompt_length=16", "data.max_response_length=8"]
    base = [f"model.path={model_path()}", f"data.train_files={write_rows(tmp_path, sums(3))}", *sizes]
    return lambda *overrides: open_inputs(settings_of(*base, *overrides))


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["data.train_batch_size=8"], "is 8, but the training data has 3 rows"),
        (["data.max_prompt_length=4", "data.filter_overlong_prompts=true"], "has 2 rows, after 1 over"),
        (["data.train_files=null"], "Set data.train_files"),
        (["data.val_files=/no/such.parquet"], "no data file at /no/such.parquet"),
        (["data.val_files=/"], "/ is a folder"),
        (["model.path=null"], "Set actor_rollout_ref.model.path"),
        (["model.path=/no/such"], "no model at /no/such: no such folder"),
        (["model.path=/"], "no config.json"),
        (["model.path=nobody/nothing"], "Cannot open the model nobody/nothing"),
    ],
)
def test_what_cannot_work_is_refused(check, overrides, words):
    with pytest.raises(UserError, match=words):
        check(*overrides)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_limits_beyond_the_models_context(check, model_path, architecture):
    model = f"model.path={model_path(architecture, max_position_embeddings=32)}"
    assert len(check(model, "data.max_response_length=16").training) == 3
    with pytest.raises(UserError, match=r"32 positions.* 16 \+ 64"):
        check(model, "data.max_response_length=64")


@pytest.mark.parametrize("architecture", ["llama", "qwen2"])
def test_a_folder_without_a_tokenizer(check, tmp_path, architecture):
    make_model(architecture).save_pretrained(tmp_path / "bare")
    with pytest.raises(UserError, match="tokenizer"):
        check(f"model.path={tmp_path}/bare")


def test_a_model_that_is_not_causal(check, tmp_path):
    T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(UserError, match="not a causal language model"):
        check(f"model.path={tmp_path}/t5")


def test_the_plan_does_the_batch_arithmetic():
    launch = launch_of("rollout.n=3", "actor.ppo_mini_batch_size=80", "trainer.total_epochs=5")
    plan = describe_plan(launch, Findings(7473, 0, 2, 0, "1 GPU"))
    for words in [
        "1,024 prompts x 3 samples = 3,072 sequences",
        "13 updates",
        "has 64 prompts",
        "35 steps",
        "2 dropped",
    ]:
        assert words in plan
    assert "Warning" not in plan


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("rollout.n=1", "GRPO has no group"),
        ("rollout.top_p=0.9", "with top_p=0.9, training is off-policy"),
        ("actor.ppo_mini_batch_size=2000", "it is the whole batch"),
        ("actor.optim.lr_warmup_steps_ratio=0.1", "warm-up over 10% of the run"),
        ("actor.use_dynamic_bsz=true", "No effect, since micro-batches"),
    ],
)
def test_the_plan_calls_out(override, words):
    assert words in describe_plan(launch_of("rollout.n=8", override))


def test_an_earlier_run_is_moved_aside_and_a_running_one_left_alone(tmp_path):
    settings = settings_of(f"trainer.default_local_dir={tmp_path}", "actor.optim.lr=3e-7")
    for number in range(3):
        with RunFolder(settings) as folder:
            folder.write_metrics(number, {})
            folder.write_samples(1, [{"run": number}])
            with pytest.raises(UserError, match="Another run is writing"):
                RunFolder(settings)
    for number, place in enumerate(["earlier/1", "earlier/2", "."]):
        assert (tmp_path / place / "metrics.jsonl").read_text() == f'{{"step": {number}}}\n'
        assert (tmp_path / place / "rollouts/1.jsonl").read_text() == f'{{"run": {number}}}\n'
    assert parse_launch(yaml.safe_load((tmp_path / "config.yaml").read_text())).settings == settings


def test_another_runs_samples_are_left_alone(tmp_path):
    first, second = (
        settings_of(f"trainer.default_local_dir={tmp_path}/{name}", f"trainer.rollout_data_dir={tmp_path}/dumps")
        for name in "ab"
    )
    for _ in range(2):
        with RunFolder(first) as folder:
            folder.write_samples(1, [{}])
    with pytest.raises(UserError, match="samples of another run"):
        RunFolder(second)
    assert (tmp_path / "dumps/1.jsonl").exists() and (tmp_path / "a/earlier/1/rollouts/1.jsonl").exists()


def test_a_closed_pipe_ends_the_display_and_not_the_run(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr("sys.stdout", pipe)
        console = Console()
        console.log.attach(tmp_path / "log.txt")
        with console.capturing():
            console.say("one")
            console.say("two")
    assert (tmp_path / "log.txt").read_text() == "one\ntwo\n"


def test_shards_must_divide_the_workers():
    check_sharding(settings_of("actor.fsdp_config.fsdp_size=2"), 4)
    with pytest.raises(UserError, match="does not divide 3 workers"):
        check_sharding(settings_of("actor.fsdp_config.fsdp_size=2"), 3)


def test_files_that_no_run_wrote_are_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="no rlcore run wrote"):
        RunFolder(settings_of(f"trainer.default_local_dir={tmp_path}"))
    assert (tmp_path / "config.yaml").read_text() == "mine"
    with pytest.raises(UserError, match="Cannot write the run folder"):
        RunFolder(settings_of(f"trainer.default_local_dir={tmp_path}/config.yaml/run"))


def test_a_run_does_not_move_its_own_model_away(tmp_path):
    with pytest.raises(UserError, match="this run folder's own"):
        RunFolder(settings_of(f"trainer.default_local_dir={tmp_path}", f"model.path={tmp_path}/final"))


def test_a_models_text_stays_text_on_the_console(capsys):
    Console().say("[bold]x[/nothing] :smile: \x1b[2J\r")
    assert capsys.readouterr().out == "[bold]x[/nothing] :smile: \\x1b[2J\\r\n"
