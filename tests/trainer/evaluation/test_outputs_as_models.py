"""A run folder or a checkpoint as the model of each command, and the settings that come with it."""

import shutil
from pathlib import Path

import pytest
import torch

from rlcore.errors import UserError
from tests.support.checkpoints import weights
from tests.support.modeling.models import open_plain
from tests.support.settings import settings_of, sums, write_rows
from tests.support.workers import read_lines
from tests.trainer.agents.test_tool_loop import MULTIPLY
from tests.trainer.evaluation.conftest import NOISY, SMALL, files_in, write_lines
from tests.trainer.evaluation.test_evaluate import greedy_texts
from trainer.checkpoints.run_layout import write_config
from trainer.estimation.estimate import estimate
from trainer.estimation.gpus import find_gpu
from trainer.estimation.report import to_json
from trainer.evaluation.requests import evaluation_request, generation_request

VALIDATED = [
    *("data.val_files=test.parquet", "trainer.test_freq=1", "trainer.val_before_train=false", "trainer.seed=5"),
    *("rollout.val_kwargs.n=3", "rollout.val_kwargs.do_sample=true", "rollout.val_kwargs.temperature=0.7"),
    *("data.val_max_samples=4", "data.system_prompt=add", "trainer.validation_data_dir=validated"),
    "data.max_prompt_length=24",
]
SAVED = ["trainer.save_freq=1", "actor.optim.lr=0.03"]
LORA = ["model.lora_rank=4"]
BFLOAT16 = ["actor.fsdp_config.dtype=bfloat16", "rollout.dtype=bfloat16"]
CASES = [pytest.param([], id="full"), pytest.param(LORA, id="lora", marks=pytest.mark.slow)]


def last_validation(folder):
    return {name: value for name, value in read_lines(folder / "metrics.jsonl")[-1].items() if name.startswith("val-")}


@pytest.mark.parametrize("extra", [*CASES, pytest.param(BFLOAT16, id="bfloat16", marks=pytest.mark.slow)])
def test_a_run_folder_its_checkpoint_and_its_best_model_repeat_the_last_validation(commands, run, monkeypatch, extra):
    """The run names its model and its data by relative paths, and is evaluated from another directory."""
    folder = run("model.path=tiny", *VALIDATED, *SAVED, *extra)
    last = last_validation(folder)
    outputs = [line["output"] for line in read_lines("validated/1.jsonl")]
    assert "val-core/arithmetic/acc/pass@3" in last and len(outputs) == 12
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for model in (folder, folder / "global_step_1", folder / "best"):
        assert last.items() <= commands.evaluate(model, output=model.name).items()
        assert [line["output"] for line in read_lines(f"{model.name}/samples.jsonl")] == outputs
        assert sorted(path.name for path in Path(model.name).glob("[!.]*")) == [
            "log.txt",
            "metrics.json",
            "samples.jsonl",
        ]
        assert not Path(model.name, ".model").exists()


MULTIPLYING_GAME = '''
class Game:
    def reset(self, **row):
        self.products = []

    def multiply(self, a: int, b: int) -> int:
        """Multiplies.

        Args:
            a: One number.
            b: Another.
        """
        self.products.append(a * b)
        return a * b

    def get_reward(self):
        return float(len(self.products))
'''


@pytest.mark.slow
@pytest.mark.parametrize("agent", [MULTIPLY, "rollout.multi_turn.environment_path=game.py"], ids=["tools", "game"])
def test_a_run_with_tools_or_an_environment_repeats_its_last_validation(commands, run, tool_model, agent):
    Path("game.py").write_text(MULTIPLYING_GAME)
    rows = sums(4, chat=True)
    write_rows(Path(), rows, "test")
    sizes = ["data.max_prompt_length=200", "data.max_response_length=200", "rollout.multi_turn.max_assistant_turns=3"]
    folder = run(f"model.path={tool_model}", agent, *VALIDATED[:7], *sizes, rows=rows)
    last = last_validation(folder)
    assert last["val-aux/num_turns/max"] > 2
    assert last.items() <= commands.evaluate(folder).items()


@pytest.mark.slow
def test_a_checkpoint_is_fine_tuned_and_teaches_as_its_final_model_does(commands, run, fine_tune):
    first = run(*SAVED, name="first")
    results = []
    for name in ("final", "global_step_1"):
        tuned = fine_tune(f"model.path={first / name}", "trainer.total_epochs=1", name=f"tuned_{name}")
        teacher = ["distillation.enabled=true", f"distillation.teacher_models.teacher_model.model_path={first / name}"]
        taught = run(*SAVED, *teacher, name=f"taught_{name}")
        results.append([open_plain(folder / "final").state_dict() for folder in (tuned, taught)])
    torch.testing.assert_close(*results, atol=0, rtol=0)

    commands.evaluate(tuned, "test.parquet", NOISY, *SMALL)
    assert [line["output"] for line in read_lines("out/samples.jsonl")] == greedy_texts(tuned / "final", sums(6))


@pytest.mark.slow
@pytest.mark.parametrize("extra", CASES)
def test_a_run_folder_and_its_checkpoint_train_generate_and_are_estimated_as_the_final_model(commands, run, extra):
    first = run(*SAVED, *extra, name="first")
    shutil.copytree(first / "final", "exported")
    expected = weights(run("model.path=exported", *SAVED, name="expected"))
    texts = greedy_texts("exported", sums(6))
    assert texts != greedy_texts("tiny", sums(6))

    def estimated(model):
        sizes = ["data.max_prompt_length=16", "data.max_response_length=8"]
        return to_json(estimate(settings_of(f"model.path={model}", *sizes), find_gpu("H100")))

    def check(model, name):
        second = run(f"model.path={model}", *SAVED, name=name)
        torch.testing.assert_close(weights(second), expected, atol=0, rtol=0)
        assert not (second / ".starting_models").exists()
        output = commands.generate(model, "test.parquet", *SMALL, output=f"{name}.jsonl")
        assert [row["responses"] for row in read_lines(output)] == [[text] for text in texts]
        assert estimated(model) == estimated("exported")

    check(first, "from_run")
    check(first / "global_step_1", "from_checkpoint")
    shutil.rmtree(first / "final")
    check(first, "from_unfinished_run")


@pytest.mark.slow
def test_a_lora_run_that_started_from_a_lora_checkpoint_resumes_and_is_a_model_too(commands, run):
    run(*SAVED, *LORA, name="first")
    settings = ["model.path=first/global_step_1", *SAVED, *LORA]
    run(*settings, name="second")
    second = run(*settings, "trainer.total_training_steps=2", name="second")
    output = commands.generate(second / "global_step_2", "test.parquet", *SMALL)
    assert [row["responses"][0] for row in read_lines(output)] == greedy_texts(second / "final", sums(6))
    assert not torch.equal(
        *(open_plain(f"{name}/final").model.layers[0].mlp.up_proj.weight for name in ("first", second))
    )

    shutil.move("first", "moved")
    with pytest.raises(UserError, match="needs the model that they were trained on"):
        commands.generate(second / "global_step_2", "test.parquet", *SMALL, output="lost.jsonl")
    assert not Path("lost.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize("saves", [True, False])
def test_a_run_that_names_its_own_folder_as_the_model_is_refused_and_keeps_its_result(run, saves):
    settings = SAVED if saves else [SAVED[1], "trainer.autosave_minutes=0"]
    folder = run(*settings)
    final = files_in(folder / "final")
    with pytest.raises(UserError, match="model"):
        run(*settings, f"model.path={folder}", "trainer.total_training_steps=2")
    assert final and files_in(folder / "final") == final


@pytest.fixture
def stored_run(tmp_path, monkeypatch):
    """`stored_run(*overrides)` writes the settings of a run that this user has launched, to the folder `run`."""
    monkeypatch.chdir(tmp_path)
    Path("reward.py").touch()
    write_lines("held_out.jsonl", sums(2))

    def stored_run(*overrides):
        Path("run").mkdir()
        Path("run/log.txt").touch()
        write_config(tmp_path / "run", settings_of("data.val_files=held*.jsonl", *overrides))

    return stored_run


def evaluation_of(model, *data, n=None, values=None):
    return evaluation_request(model, list(data), Path("out"), n, values or {}, None, None, False).launch


def test_the_users_own_arguments_win_over_the_runs_settings(stored_run, tmp_path):
    reward = ["custom_reward_function.path=reward.py", "custom_reward_function.name=mine"]
    stored_run(*reward, *VALIDATED[4:8], "data.system_prompt=add", "rollout.temperature=0.3")
    launch = evaluation_of("run")
    assert launch.settings.data.val_files == [str(tmp_path / "held*.jsonl")]
    assert "data.system_prompt=add" in launch.notes["Inherited"]

    values = {"custom_reward_function.path": "other.py", "data.system_prompt": None}
    settings = evaluation_of("run", "other.jsonl", n=1, values=values).settings
    assert (settings.data.val_max_samples, settings.data.system_prompt) == (-1, None)
    assert settings.custom_reward_function.name == "compute_score"
    assert settings.actor_rollout_ref.rollout.val_kwargs.greedy
    assert evaluation_of("run", n=8).settings.actor_rollout_ref.rollout.val_kwargs.temperature == 1

    settings = generation_request("run", ["other.jsonl"], Path("out.jsonl"), None, {}, False).launch.settings
    assert settings.data.system_prompt == "add" and settings.custom_reward_function.path is None
    assert settings.actor_rollout_ref.rollout.val_kwargs.greedy


def test_a_table_from_python_is_evaluated_whole_though_the_run_validated_on_part_of_one(stored_run):
    stored_run("data.val_files='python://val_data'", "data.val_max_samples=4")
    assert evaluation_of("run", "python://val_data").settings.data.val_max_samples == -1


def test_a_response_length_that_the_user_gives_is_not_capped_by_the_runs_other_limits(stored_run):
    stored_run("rollout.val_kwargs.max_tokens=100", "rollout.max_model_len=600")
    assert evaluation_of("run").settings.validation_tokens == 100
    settings = evaluation_of("run", values={"rollout.response_length": 2000}).settings
    assert (settings.validation_tokens, settings.actor_rollout_ref.rollout.max_model_len) == (2000, None)


@pytest.mark.parametrize(
    ("key", "value", "nothing"),
    [
        ("custom_reward_function.path", "reward.py", None),
        ("trainer.plugins", "[reward.py]", []),
        ("actor_rollout_ref.rollout.agent.path", "reward.py", None),
        ("actor_rollout_ref.rollout.multi_turn.function_tool_path", "reward.py", None),
        ("actor_rollout_ref.rollout.multi_turn.builtin_tools", "[python]", []),
    ],
)
def test_a_run_that_was_copied_here_runs_no_code_unasked(stored_run, key, value, nothing):
    stored_run(f"{key}={value}", "data.system_prompt=add")
    assert key.removeprefix("actor_rollout_ref.") in evaluation_of("run").notes["Inherited"]
    shutil.copytree("run", "copy")
    with pytest.raises(UserError, match=f"not launched by you(.|\n)*{key}="):
        evaluation_of("copy")
    assert evaluation_of("copy", values={key: nothing}).settings.data.system_prompt == "add"


def test_a_secret_of_the_run_must_be_given_again(stored_run):
    options = "custom_reward_function.reward_kwargs"
    stored_run("custom_reward_function.path=reward.py", f"{options}.api_key=sk-first-0123456789", f"{options}.judge=a")
    with pytest.raises(UserError, match="api_key"):
        evaluation_of("run")
    launch = evaluation_of("run", values={f"{options}.api_key": "sk-second-0123456789"})
    assert launch.settings.custom_reward_function.reward_kwargs == {"api_key": "sk-second-0123456789", "judge": "a"}
