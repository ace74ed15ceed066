"""No secret is stored or shown, and no text steers the terminal. Every key here is made up."""

import json
import sys
import uuid

import pytest
import yaml
from hydra.core.global_hydra import GlobalHydra

from rlcore.errors import RunFailed, RunStopped, UserError, exit_on_user_error
from rlcore.settings.parse import parse_launch
from rlcore.settings.secrets import is_same_setting, redacted_settings, redacted_value
from tests.support.settings import launch_of
from trainer import main
from trainer.checkpoints.run_layout import stored_settings, write_config
from trainer.health.finding import Finding, write_findings
from trainer.observability.console import Console
from trainer.report.page import write_report
from trainer.report.record import read_runs

KWARGS = "custom_reward_function.reward_kwargs"


def new_secret():
    """One that no earlier test has made known to this process, and that has no provider's prefix."""
    return f"Zq7{uuid.uuid4().hex}"


def settings_with(arguments):
    return parse_launch({"custom_reward_function": {"path": "r.py", "reward_kwargs": arguments}}).settings


def stored_arguments(arguments):
    return redacted_settings(settings_with(arguments))["custom_reward_function"]["reward_kwargs"]


def filled(template, secret):
    return yaml.safe_load(template.replace("SECRET", secret))


@pytest.fixture
def secret():
    return new_secret()


SECRET_ARGUMENTS = [
    *(f"{name}: SECRET" for name in ("api_key", "apiKey", "OPENAI_API_KEY", "key", "judge_key", "token", "hf_token")),
    *(f"{name}: SECRET" for name in ("password", "db_pass", "client_secret", "aws_access_key_id", "credential")),
    "api_keys: [SECRET, other-SECRET]",
    "credentials: {user: me, value: SECRET}",
    "headers: {Authorization: Bearer SECRET, x-api-key: SECRET}",
    "headers: [[X-Api-Key, SECRET]]",
    "judges: [{model: a, api_key: SECRET}]",
    "url: https://me:SECRET@judge.example/v1",
    "url: https://SECRET@judge.example/v1",
    "url: https://judge.example/v1?version=2&key=SECRET",
    "webhook_url: https://chat.example/hooks/SECRET",
    """options: '{"api_key": "SECRET"}'""",
    "database: host=a password=SECRET port=5",
    "anything: sk-SECRET",
    "api_key: ${oc.env:PLAIN}",
    "anything: ${oc.env:PLAIN}",
    "anything: before ${oc.env:PLAIN} after",
    "url: https://judge.example/${oc.env:JUDGE_KEY}/v1",
    "{api_key: SECRET, copy: 'signed ${.api_key}'}",
]


@pytest.mark.parametrize("template", SECRET_ARGUMENTS)
def test_a_secret_reaches_the_reward_is_not_stored_and_may_be_rotated(template, monkeypatch):
    launches = []
    for secret in (new_secret(), new_secret()):
        for variable in ("PLAIN", "JUDGE_KEY"):
            if variable in template:
                monkeypatch.setenv(variable, secret)
        settings = settings_with(filled(template, secret))
        assert secret in json.dumps(settings.custom_reward_function.reward_kwargs)
        launches.append(redacted_settings(settings))
        assert secret not in json.dumps(launches[-1])
    assert launches[0] == launches[1]


def test_short_and_plain_secrets_are_not_stored_and_leave_paths_alone():
    assert set(stored_arguments({"api_key": "abc", "password": 123456, "secret": "swordfish"}).values()) == {
        "<redacted>"
    }
    settings = launch_of("reward.reward_kwargs.password=swordfish", "model.path=/home/swordfish/model").settings
    assert redacted_settings(settings)["actor_rollout_ref"]["model"]["path"] == "/home/swordfish/model"


def test_other_sections_have_secrets_too(secret):
    sections = ["reward.reward_kwargs", "rollout.engine_kwargs.vllm", "algorithm.estimator_kwargs"]
    launch = launch_of(*(f"{key}.api_key={secret}" for key in sections), f"data.train_files=s3://a:{secret}@bucket/x")
    assert secret not in json.dumps(redacted_settings(launch.settings))


def test_ordinary_values_are_stored_as_they_are(monkeypatch):
    monkeypatch.setenv("JUDGE_MODEL", "Qwen/Qwen2.5-72B-Instruct")
    monkeypatch.setenv("WHERE", "/data/run-1")
    monkeypatch.setenv("CUTOFF", "0.12345")
    ordinary = {
        "max_tokens": 4096,
        "prompt_key": "question_v2",
        "answer_key": "gt_answer_2",
        "key": "ground_truth",
        "eos_token": "<|im_end|>",
        "token": "</think>",
        "stop_tokens": ["Question:"],
        "tokenizer": "Qwen/Qwen3-8B",
        "api_key_env": "OPENAI_API_KEY",
        "api_key": None,
        "use_auth": True,
        "pass_k": 8,
        "secret_word": "banana",
        "url": "http://judge.example:8000/v1/@a?version=2024-02-01",
        "rubric": "The secret: always check twice.",
        "auth": {"type": "oauth", "url": "https://login.example/v2"},
    }
    assert stored_arguments(ordinary) == ordinary
    from_environment = {"judge": "${oc.env:JUDGE_MODEL}", "rules": "${oc.env:WHERE}/a", "least": "${oc.env:CUTOFF}"}
    assert list(stored_arguments(from_environment).values()) == [
        "Qwen/Qwen2.5-72B-Instruct",
        "/data/run-1/a",
        "0.12345",
    ]
    defaults = launch_of().settings
    assert redacted_settings(defaults) == defaults.model_dump(mode="json")


@pytest.mark.parametrize(
    ("stored", "current", "same"),
    [
        ("api_key: SECRET", "api_key: SECRET", True),
        ("api_keys: [SECRET]", "api_keys: [SECRET, b-SECRET]", True),
        ("anything: use SECRET", "anything: use ${oc.env:PLAIN}", True),
        ("url: https://me:SECRET@a.example", "url: https://me:SECRET@a.example", True),
        ("url: https://me:SECRET@a.example", "url: https://me:SECRET@b.example", False),
        ("url: https://a.example?key=SECRET", "url: https://a.example?key=SECRET&model=b", False),
        ("judges: [{model: a, token: SECRET}]", "judges: [{model: a, token: SECRET}]", True),
        ("judges: [{model: a, token: SECRET}]", "judges: [{model: b, token: SECRET}]", False),
        ("answer_key: gold", "answer_key: silver", False),
        ("rubric_key: rubric_v1", "rubric_key: rubric_v2", False),
        ("first_pass: gpt-4o-mini", "first_pass: gpt-4o", False),
        ("verdict_token: Correct", "verdict_token: Incorrect", False),
        ("judge_key: my-key-1", "judge_key: my-key-2", True),
    ],
)
def test_an_old_checkpoints_plain_secret_is_neither_a_change_nor_shown(stored, current, same, secret, monkeypatch):
    monkeypatch.setenv("PLAIN", new_secret())
    ((name, old),) = filled(stored, secret).items()
    new = stored_arguments(filled(current, new_secret()))[name]
    assert is_same_setting(f"{KWARGS}.{name}", old, new) == same
    assert same or secret not in str(redacted_value(f"{KWARGS}.{name}", old))


def test_a_stored_config_opens_but_cannot_launch_without_its_secret(tmp_path, secret):
    write_config(tmp_path, settings_with({"api_key": secret, "model": "judge"}))
    assert stored_settings(tmp_path).custom_reward_function.reward_kwargs == {"api_key": "<redacted>", "model": "judge"}
    stored = yaml.safe_load((tmp_path / "config.yaml").read_text())
    with pytest.raises(UserError, match=r"reward_kwargs\.api_key holds <redacted>.* Give its value again"):
        parse_launch(stored)
    stored["custom_reward_function"]["reward_kwargs"]["api_key"] = secret
    assert parse_launch(stored).settings.custom_reward_function.reward_kwargs["api_key"] == secret


def test_the_report_of_old_run_folders_has_none_of_their_secrets(tmp_path):
    secrets = {tmp_path / name: new_secret() for name in "ab"}
    for folder, secret in secrets.items():
        folder.mkdir()
        (folder / "config.yaml").write_text(f"reward: {{reward_kwargs: {{api_key: {secret}, model: {folder.name}}}}}")
        (folder / "metrics.jsonl").write_text('{"step": 1, "critic/score/mean": 0.5}\n')
        write_findings(folder, [Finding(step=1, kind="grader_errors", message=f"Wrong key {secret}")])
    write_report(read_runs(list(secrets)), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "Wrong key" in page and "reward_kwargs.model" in page
    assert not [secret for secret in secrets.values() if secret in page]


def test_the_screen_and_the_log_have_no_secret_and_no_escape(tmp_path, secret, monkeypatch, capsys):
    ambient = new_secret()
    monkeypatch.setenv("OPENAI_API_KEY", ambient)
    arguments = {"headers": {"Authorization": f"Bearer {secret}"}, "password": "back\\slash'9"}
    settings_with(arguments)
    text = f"{arguments} {secret} {secret[:20]}... {ambient} \x1b]0;title\x07 \u202e"
    console = Console()
    console.log.attach(tmp_path / "log.txt")
    console.say(text)
    with console.capturing():
        print(text)
    expected = (
        "{'headers': {'Authorization': '<redacted>'}, 'password': \"<redacted>\"} "
        "<redacted> <redacted>... <redacted> \\x1b]0;title\\x07 \\u202e\n"
    )
    assert capsys.readouterr().out == expected
    assert (tmp_path / "log.txt").read_text() == 2 * expected


@pytest.mark.parametrize("kind", [UserError, RunStopped, RunFailed, ValueError])
def test_the_last_words_of_a_command_have_no_secret_and_no_escape(kind, secret, capsys):
    settings_with({"api_key": secret})
    with pytest.raises(SystemExit), exit_on_user_error():
        raise kind(f"the column \x1b[2J and {secret}")
    assert "the column \\x1b[2J and <redacted>" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("--cfg all", 0, "anything: ${oc.env:PLAIN}"),
        ("--cfg job --resolve", 0, "anything: <redacted>"),
        ("--cfg job --package custom_reward_function", 0, "api_key: <redacted>"),
        ("--multirun trainer.seed=1,2", 0, "Plan"),
        ("reward.custom_reward_function.reward_kwargs.api_key=other-SECRET", 0, "[conflicting_aliases]"),
        ("ray_kwargs.ray_init.runtime_env.env_vars.WANDB_API_KEY=other-SECRET", 0, "No effect"),
        ("sandbox_fusion.url=https://a:other-SECRET@sandbox.example", 0, "Plan"),
        ("actor_rollout_ref.rollout.agent.custom_async_server.path=https://a:other-SECRET@b", 2, "is not supported"),
        ("data.train_batch_size=${oc.env:PLAIN}", 2, "valid integer"),
        ("reward.reward_kwargs={token:SECRET", 2, "Cannot read the argument"),
        ("reward_model.model.path=${oc.env:NOT_SET_ANYWHERE}", 0, "No effect, since the reward model is off"),
        ("--api_key other-SECRET", 2, "--api_key is not a flag"),
        ("data.\x1b[2J=1", 2, "\\x1b[2J"),
        ("actor_rollout_ref.rollout.n=1000000", 2, "over the limit"),
    ],
)
def test_the_command_line_shows_and_saves_no_secret(arguments, status, words, secret, tmp_path, monkeypatch, capsys):
    (tmp_path / "recipes").mkdir()
    (tmp_path / "recipes/mine.yaml").write_text(
        "defaults: [ppo_trainer, _self_]\n"
        "custom_reward_function:\n"
        "  path: r.py\n"
        f"  reward_kwargs: {{password: file-{secret}, anything: '${{oc.env:PLAIN}}'}}\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLAIN", f"env-{secret}")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    usual = [f"--config-path={tmp_path}/recipes", "--config-name=mine", "trainer.dry_run=true"]
    given = [*usual, f"{KWARGS}.api_key=argument-{secret}", *arguments.replace("SECRET", secret).split()]
    monkeypatch.setattr(sys, "argv", ["main", *given])
    GlobalHydra.instance().clear()
    try:
        main.main()
        code = 0
    except SystemExit as stop:
        code = stop.code
    output = "".join(capsys.readouterr())
    saved = [path.read_text() for path in tmp_path.glob("multirun/**/*.yaml")]
    assert code == status and words in output, output
    assert len(saved) == arguments.count("--multirun")
    assert secret not in "".join([output, *saved]) and "\x1b" not in output


CARELESS_REWARD = """
import os
def compute_score(solution_str, api_key, anything, headers, **_):
    assert (api_key, anything) == ("argument-" + os.environ["EXPECTED"], "env-" + os.environ["EXPECTED"])
    print("called with", api_key, anything, headers, os.environ["OPENAI_API_KEY"])
    if os.path.exists("fail"):
        raise ValueError("Wrong key " + api_key)
    return len(solution_str) % 3
"""


@pytest.mark.slow
def test_a_whole_run_leaves_no_secret_in_its_folder_or_its_output(launcher, tmp_path):
    pytest.importorskip("wandb")
    (tmp_path / "home/reward.py").write_text(CARELESS_REWARD)
    first, rotated = new_secret(), new_secret()

    def launch(secret, *overrides, status=0):
        launcher.environment |= {"EXPECTED": secret, "PLAIN": f"env-{secret}", "OPENAI_API_KEY": f"ambient-{secret}"}
        launcher.environment["WANDB_MODE"] = "offline"
        given = [f"api_key=argument-{secret}", "anything=${oc.env:PLAIN}", f"headers.Authorization=Bearer h-{secret}"]
        usual = ["trainer.logger=[console,wandb,tensorboard]", "trainer.save_freq=1"]
        return launcher.run(*(f"{KWARGS}.{text}" for text in given), *usual, *overrides, status=status)

    output = launch(first)
    assert "called with <redacted> <redacted>" in (tmp_path / "run/log.txt").read_text()
    assert "This run has finished" in launch(rotated)
    (tmp_path / "fail").touch()
    output += launch(rotated, "trainer.total_training_steps=3", status=2)
    assert "Wrong key <redacted>" in output and "reward_kwargs" not in output
    assert first not in output and rotated not in output

    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {"config.yaml", "checkpoint.json", "report.html", "debug.log"} <= {path.name for path in files}
    assert any(b"trainer.save_freq=1" in path.read_bytes() for path in files if path.suffix == ".wandb")
    assert not [path for path in files for secret in (first, rotated) if secret.encode() in path.read_bytes()]
