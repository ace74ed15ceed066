"""The Python API in this process, where Ray is already running, on the shared workers."""

import os
import random
import signal
import sys
import threading
import zlib

import pandas as pd
import pytest
import ray
import torch
from safetensors.torch import load_file

from rlcore.errors import UserError
from tests.support.modeling.tool_models import save_tool_model
from tests.support.settings import FLOAT32, spell_out, sums
from tests.support.workers import borrowing, read_lines, samples
from trainer import evaluate, generate, train

TABLE = pd.DataFrame({"prompt": [f"{number}+1=" for number in range(6)], "level": range(6)})
SMALL = {
    **dict(override.split("=") for override in spell_out(FLOAT32)),
    "data.max_prompt_length": 16,
    "data.max_response_length": 12,
    "trainer.device": "cpu",
    "trainer.n_gpus_per_node": 1,
    "reward.num_workers": 1,
}
ONE_STEP = SMALL | {"data.train_batch_size": 3, "actor_rollout_ref.rollout.n": 4, "trainer.total_training_steps": 1}


@pytest.fixture(autouse=True)
def shared_workers(group_of):
    with borrowing(group_of(1, "cpu")):
        yield


def noise_times(scale):
    def noise(solution_str):
        return scale * (zlib.crc32(solution_str.encode()) % 5) / 4

    return noise


def state_of_the_process():
    return {
        "environment": dict(os.environ),
        "handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "streams": (sys.stdout, sys.stderr, sys.excepthook),
        "random": (random.getstate(), torch.get_rng_state().tolist()),
        "threads": torch.get_num_threads(),
        "ray job": ray.is_initialized() and ray.get_runtime_context().get_job_id(),
    }


def test_a_call_trains_as_the_same_settings_and_files_do_and_leaves_the_process_as_it_was(tmp_path, model_path, run):
    from_files = run()
    before = state_of_the_process()
    result = train(model_path(), sums(6), noise_times(1), tmp_path / "called", ONE_STEP)
    assert state_of_the_process() == before

    assert [line["step"] for line in result.metrics] == [1] and result.metrics[0]["actor/grad_norm"] > 0
    assert result.report.is_file() and result.best is None
    torch.testing.assert_close(
        load_file(result.final / "model.safetensors"), load_file(from_files / "final/model.safetensors"), rtol=0, atol=0
    )


def test_a_finished_run_trains_again_or_says_that_it_did_not(tmp_path, model_path, capsys):
    scale_file = tmp_path / "scale.txt"
    unscaled = noise_times(1)

    def reward(solution_str):
        return float(scale_file.read_text()) * unscaled(solution_str)

    def call(reward=reward, **settings):
        return train(model_path(), sums(6), reward, tmp_path / "called", ONE_STEP | settings)

    scale_file.write_text("1")
    first = call()
    weights = (first.final / "model.safetensors").read_bytes()
    scale_file.write_text("2")
    second = call()
    assert second.metrics[0]["critic/score/mean"] == 2 * first.metrics[0]["critic/score/mean"] > 0
    assert (second.folder / "earlier/1/final/model.safetensors").read_bytes() == weights

    with_checkpoint = {"trainer.save_freq": 1}
    saved = call(**with_checkpoint)
    capsys.readouterr()
    assert call(**with_checkpoint) == saved
    assert "nothing was trained" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"the change to .*the reward function would do nothing"):
        call(noise_times(3), **with_checkpoint)


def test_rewards_in_trls_form_are_weighted_and_a_sample_that_none_scores_is_not_trained_on(tmp_path, model_path):
    def length(completion_ids, level, **_):
        return [None if row == 0 else len(ids) + sum(ids) % 3 for ids, row in zip(completion_ids, level, strict=True)]

    async def odd_level(completions, level, trainer_state):
        return [trainer_state.max_steps if row % 2 else None for row in level]

    settings = ONE_STEP | {"data.train_batch_size": 6}
    result = train(model_path(), TABLE, [length, odd_level], tmp_path, settings, reward_weights=[0.5, 10])
    lines = samples(tmp_path)
    scored = [line for line in lines if line["index"] != 0]
    assert [line["score"] for line in scored] == [
        0.5 * (len(line["response_ids"]) + sum(line["response_ids"]) % 3) + 10 * (line["index"] % 2) for line in scored
    ]
    assert len(scored) == 20 and result.metrics[0]["reward/unscored_share"] == pytest.approx(1 / 6)
    assert result.metrics[0]["reward/odd_level/mean"] == 1
    assert [line["score"] for line in lines if line["index"] == 0] == [None] * 4
    assert result.metrics[0]["critic/score/mean"] == pytest.approx(sum(line["score"] for line in scored) / 20)


def test_generated_responses_are_graded_as_an_evaluation_grades_its_own(tmp_path, model_path):
    noise = noise_times(1)
    generated = generate(model_path(), TABLE, tmp_path / "responses.parquet", SMALL, n=2)
    assert [row["level"] for row in generated.rows()] == list(TABLE.level)
    expected = sum(noise(text) for texts in generated.responses for text in texts) / 12

    sampled = evaluate(model_path(), TABLE, noise, tmp_path / "sampled", SMALL, n=2)
    (name,) = [name for name in sampled.metrics if name.endswith("/acc/mean@2")]
    assert sampled.metrics[name] == pytest.approx(expected) and len(read_lines(sampled.samples)) == 12

    for folder, responses in {"from_file": generated.path, "from_rows": list(generated.rows())}.items():
        regraded = evaluate(reward=noise, output_dir=tmp_path / folder, responses=responses)
        assert [value for name, value in regraded.metrics.items() if name.endswith("/acc/mean@2")] == [
            pytest.approx(expected)
        ]


def test_an_agent_an_environment_and_a_tool_from_the_calling_code_run_in_the_calling_process(tmp_path):
    model = save_tool_model(tmp_path / "model")
    rows = [{"prompt": [{"role": "user", "content": f"{number}+1="}], "level": number} for number in range(3)]
    settings = ONE_STEP | {"data.max_prompt_length": 1500, "data.shuffle": False}
    seen = []

    async def agent(task, client):
        seen.append((await client.chat(task["prompt"]))["role"])
        return task["level"]

    train(model, rows, None, tmp_path / "agent", settings, agent=agent)
    assert seen == ["assistant"] * 12
    assert [line["score"] for line in samples(tmp_path / "agent")] == [0] * 4 + [1] * 4 + [2] * 4

    class Game:
        def reset(self, level, **_):
            self.level = level

    def double(number: int) -> int:
        """Doubles a number.

        Args:
            number: Any number.
        """
        return 2 * number

    def level_of_game(environments):
        return [game.level for game in environments]

    train(model, rows, level_of_game, tmp_path / "game", settings, tools=[double], environment=Game)
    lines = samples(tmp_path / "game")
    assert [line["score"] for line in lines] == [0] * 4 + [1] * 4 + [2] * 4
    assert all("Doubles a number" in line["input"] for line in lines)


LOCK = threading.Lock()


def locked_reward():
    def reward(solution_str):
        with LOCK:
            return 0

    return reward


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"trainer.sed": 1}}, "trainer.seed"),
        ({"settings": ["trainer.seed=1"]}, "must be a dict"),
        ({"settings": {"actor_rollout_ref.model.path": "other"}}, "The argument model and settings"),
        ({"model": torch.nn.Linear(1, 1)}, "save_pretrained"),
        ({"reward": 1.0}, "must be a function"),
        ({"reward_weights": [1, 2]}, "2 numbers, for 1"),
        ({"reward": locked_reward()}, "uses `LOCK`"),
        ({"train_data": TABLE.rename(columns={"prompt": "question"})}, "data.prompt_key"),
        ({"train_data": ["What is 1 + 1? " * 50]}, "give each as a row"),
        ({"recipe": "grop"}, "grpo"),
    ],
)
def test_a_mistake_is_an_exception_that_names_its_cause(tmp_path, model_path, changes, message):
    arguments = {"model": model_path(), "train_data": TABLE, "reward": noise_times(1), "settings": ONE_STEP}
    before = state_of_the_process()
    with pytest.raises(UserError, match=message):
        train(output_dir=tmp_path, **arguments | changes)
    assert state_of_the_process() == before
