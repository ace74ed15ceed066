"""The checks, the plan and the console: all that needs no worker."""

import os

import pytest
from transformers import T5Config

from rlcore.data.records import make_row
from rlcore.errors import UserError
from tests.support.inputs import inputs_of
from tests.support.modeling.models import make_model, make_tokenizer
from tests.support.settings import launch_of, settings_of, sums, write_rows
from trainer.observability.console import Console
from trainer.plan.describe import Facts, check_sharding, describe_plan, plan_warnings
from trainer.plan.facts import gather_facts
from workers.cluster.devices import Devices


@pytest.fixture
def check(tmp_path, model_path):
    sizes = ["data.train_batch_size=3", "data.max_prompt_length=16", "data.max_response_length=8"]
    base = [f"model.path={model_path()}", f"data.train_files={write_rows(tmp_path, sums(3))}", *sizes]

    def check(*overrides):
        """Returns the plan."""
        launch = launch_of(*base, "rollout.n=4", *overrides)
        return describe_plan(launch, gather_facts(launch.settings, inputs_of(launch.settings), Devices("cpu", 1, 1)))

    return check


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["data.train_batch_size=8"], "is 8, but the training data has 3 rows"),
        (["data.max_prompt_length=4", "data.filter_overlong_prompts=true"], "has 2 rows, after 1 over"),
        (["data.train_files=null"], "Set data.train_files"),
        (["data.val_files=/no/such.parquet"], "no data file at /no/such.parquet"),
        (["data.val_files=/proc"], "The folder /proc has no .parquet"),
        (["data.train_max_samples=2"], "has 2 rows, of the 2 that max_samples takes"),
        (["trainer.val_only=true"], "set data.val_files"),
        (["model.override_config.hiden_size=8"], "Did you mean hidden_size"),
        (["model.override_config.max_position_embeddings=20"], "has 20 positions"),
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
    assert "3 prompts from" in check(model, "data.max_response_length=16")
    with pytest.raises(UserError, match=r"32 positions.* 16 \+ 64"):
        check(model, "data.max_response_length=64")


def test_validations_own_limit_must_fit_the_context_too(check, tmp_path):
    with pytest.raises(UserError, match=r"256 positions.*val_kwargs.max_tokens is 16 \+ 300"):
        check(f"data.val_files={tmp_path}/train.parquet", "rollout.val_kwargs.max_tokens=300")


def test_a_row_that_no_reward_can_score_is_named(check, tmp_path):
    rows = [*sums(3), make_row("poems", "a", "roses", chat=False)]
    poems = f"data.train_files={write_rows(tmp_path, rows, 'poems')}"
    with pytest.raises(UserError, match=r"(?s)poems.parquet, row 3 .*'poems' has no reward.*reward\.default"):
        check(poems)
    with pytest.raises(UserError, match=r"poems.parquet, row 3 .*'roses' is not a number, as the gsm8k reward"):
        check(poems, "reward.default=gsm8k")
    assert "last_number for arithmetic; exact for poems" in check(poems, "reward.default=exact")
    assert "compute_score in mine.py" in check(poems, "custom_reward_function.path=mine.py")


def test_only_a_built_in_reward_needs_a_ground_truth(check, tmp_path):
    rows = [{"prompt": "1+1", "answer": "2", "data_source": "arithmetic"}] * 3
    files = f"data.train_files={write_rows(tmp_path, rows, 'open')}"
    with pytest.raises(UserError, match=r"(?s)row 0 .* no column 'reward_model'.*answer.*last_number reward"):
        check(files)
    assert "3 prompts from" in check(files, "custom_reward_function.path=mine.py")

    rows = [{"prompt": "1+1", "reward_model": {"answer": "2"}, "data_source": "arithmetic"}] * 3
    with pytest.raises(UserError, match="'reward_model' must hold records"):
        check(f"data.train_files={write_rows(tmp_path, rows, 'misnamed')}")


def test_a_reward_model_alone_needs_no_ground_truth(tmp_path, model_path):
    config = make_model("llama").config
    config.architectures = ["LlamaForSequenceClassification"]
    config.save_pretrained(tmp_path / "judge")
    make_tokenizer().save_pretrained(tmp_path / "judge")
    rows = [{"prompt": "1+1", "data_source": source} for source in ("arithmetic", "poems")]
    overrides = [
        f"model.path={model_path()}",
        f"data.train_files={write_rows(tmp_path, rows)}",
        *("data.train_batch_size=2", "data.max_prompt_length=16", "data.max_response_length=8"),
        *("reward.reward_model.enable=true", f"reward.reward_model.model_path={tmp_path}/judge"),
    ]
    assert inputs_of(settings_of(*overrides)).training.rows_without_ground_truth == 2
    with pytest.raises(UserError, match="needs a ground truth"):
        inputs_of(settings_of(*overrides, "reward.weights={reward_model: 1, accuracy: 1}"))


def test_terminal_escapes_in_a_files_name_are_shown_as_text(check, tmp_path):
    write_rows(tmp_path / "odd", [make_row("poems\x1b[2J", "a", "roses", chat=False)], "a\x1b[31m")
    with pytest.raises(UserError, match=r"a\\x1b\[31m.parquet") as refusal:
        check(f"data.train_files={tmp_path}/odd")
    assert "\x1b" not in str(refusal.value)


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
    launch = launch_of("rollout.n=3", "actor.ppo_mini_batch_size=80", "trainer.total_epochs=5", "trainer.save_freq=20")
    facts = Facts(7473, 0, 2, 0, "1 GPU")
    plan = describe_plan(launch, facts)
    for words in [
        "1,024 prompts x 3 samples = 3,072 sequences",
        "13 updates",
        "has 64 prompts",
        "35 steps",
        "2 dropped",
    ]:
        assert words in plan
    assert plan_warnings(launch, facts) == []


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("actor.ppo_mini_batch_size=2000", "the whole batch is used"),
        ("actor.optim.lr_warmup_steps_ratio=0.1", "warm-up over 10% of the run"),
        ("actor.use_dynamic_bsz=true", "No effect, since micro-batches"),
        ("trainer.save_freq=20", "a checkpoint every 20 steps"),
        ("reward.weights={accuracy: 8, tag: 1}", "8 x accuracy + 1 x tag"),
    ],
)
def test_the_plan_calls_out(override, words):
    assert words in describe_plan(launch_of("rollout.n=8", override))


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


def test_a_closed_terminal_ends_the_display_and_not_the_run(tmp_path, monkeypatch):
    controller, device = os.openpty()
    with open(device, "w") as terminal:
        monkeypatch.setattr("sys.stdout", terminal)
        console = Console()
        console.log.attach(tmp_path / "log.txt")
        with console.capturing(), console.progress(2) as bar:
            os.close(controller)
            bar.advance()
            console.say("one")
    assert (tmp_path / "log.txt").read_text() == "one\n"


def test_shards_must_divide_the_workers():
    check_sharding(settings_of("actor.fsdp_config.fsdp_size=2"), 4)
    with pytest.raises(UserError, match="does not divide 3 workers"):
        check_sharding(settings_of("actor.fsdp_config.fsdp_size=2"), 3)


def test_a_sequence_parallel_size_must_divide_the_workers():
    settings = settings_of("actor.fsdp_config.ulysses_sequence_parallel_size=2")
    check_sharding(settings, 4)
    with pytest.raises(UserError, match="ulysses_sequence_parallel_size is 2, which does not divide 3 workers"):
        check_sharding(settings, 3)


def test_a_models_text_stays_text_on_the_console(capsys):
    Console().say("[bold]x[/nothing] :smile: \x1b[2J\r")
    assert capsys.readouterr().out == "[bold]x[/nothing] :smile: \\x1b[2J\\r\n"


def test_a_folder_that_holds_the_validation_file_is_refused_as_training_data(check, tmp_path):
    held_out = write_rows(tmp_path, sums(2), "test")
    with pytest.raises(UserError, match=r"both take in .*test\.parquet, so the run would train on its held-out"):
        check(f"data.train_files={tmp_path}", f"data.val_files={held_out}")


@pytest.mark.parametrize("chat", [True, False])
def test_the_token_that_closes_a_turn_stops_a_response_to_a_chat_prompt(tmp_path, model_path, chat):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<pad>{% endfor %}a:"
    settings = settings_of(
        f"model.path={model_path()}",
        f"data.train_files={write_rows(tmp_path, sums(3, chat=chat))}",
        "data={train_batch_size: 3, max_prompt_length: 16, max_response_length: 8}",
        f"model.custom_chat_template='{template}'",
    )
    tokenizer = make_tokenizer()
    closing = {tokenizer.pad_token_id} if chat else set()
    assert inputs_of(settings).stop_ids == {tokenizer.eos_token_id} | closing
