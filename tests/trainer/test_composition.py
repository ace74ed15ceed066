"""The parts of a run can be used apart: a run as a function, the loop with another method, and inference alone."""

import json
import os
import signal
from contextlib import nullcontext

import pytest
import ray
import torch

import trainer.run
from tests.support.inputs import inputs_of
from tests.support.modeling.models import open_plain
from tests.support.settings import FLOAT32, launch_of, sums, write_rows
from tests.support.workers import borrowing, read_lines
from trainer.checkpoints.run_folder import RunFolder
from trainer.evaluation.best_model import BestModel, HeldOutScore, Validation
from trainer.inference import Inference
from trainer.observability.console import Console, Log
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.spec import validation_spec
from trainer.setup.restarts import Restarts
from trainer.setup.worker_groups import WorkerGroupStarter
from trainer.signals import Signals


@pytest.fixture
def overrides(tmp_path, model_path):
    return [
        *FLOAT32,
        f"model.path={model_path()}",
        f"data.val_files={write_rows(tmp_path, sums(3))}",
        "data.max_prompt_length=16",
        "data.max_response_length=6",
        "reward.num_workers=1",
        "trainer.device=cpu",
        "trainer.val_only=true",
        f"trainer.default_local_dir={tmp_path / 'run'}",
    ]


def test_a_run_returns_its_result_and_leaves_the_process_as_it_was(group_of, overrides, tmp_path):
    group = group_of(1)
    environment = dict(os.environ)
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    with borrowing(group):
        result = trainer.run.run(launch_of(*overrides), Console(), nullcontext(), Signals())
    assert result.metrics == read_lines(result.folder / "metrics.jsonl") and len(result.metrics) == 1
    assert (result.final, result.best, result.report.exists()) == (None, None, True)
    assert dict(os.environ) == environment and ray.is_initialized()
    assert {number: signal.getsignal(number) for number in handlers} == handlers


def test_inference_needs_no_trainer_no_reward_and_no_run_folder(group_of, overrides, model_path, tmp_path):
    settings = launch_of(*overrides).settings
    inputs = inputs_of(settings)
    group = group_of(1)
    starter = WorkerGroupStarter(inputs.roles, group.devices, 60, None, Restarts(0), Log())
    tasks = {row: inputs.validation[row] for row in range(3)}
    with borrowing(group), Inference.of(settings, inputs, None).alone(starter, None, Stopwatch()) as (collector, _):
        episodes = collector.collect(tasks, validation_spec(settings, frozenset(), inputs.agents.roll_out))
    model = open_plain(model_path())
    for task, episode in zip(tasks.values(), episodes, strict=True):
        tokens = list(task.prompt_ids)
        for _ in range(6):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert task.prompt_ids + episode.sampled_ids == tokens
        assert episode.text == inputs.chat_tokenizer.decode(episode.sampled_ids)
    assert not (tmp_path / "run").exists()


def test_the_best_model_of_a_format_1_folder_is_the_one_to_beat(overrides, tmp_path):
    with RunFolder(launch_of(*overrides).settings) as folder:
        (folder.path / "best").mkdir()
        stored = {"step": 4, "val-core/a/reward/mean@1": 0.25, "val-core/b/reward/mean@1": 0.75}
        (folder.path / "best/validation.json").write_text(json.dumps(stored))
        best = BestModel(folder, lambda target: target.mkdir(), is_wanted=True)
        best.offer(Validation({}, HeldOutScore(step=5, value=0.5)))
        assert best.score == HeldOutScore(step=4, value=0.5)
        best.offer(Validation({}, HeldOutScore(step=6, value=0.6)))
        assert BestModel(folder, print, is_wanted=True).score == HeldOutScore(step=6, value=0.6)
