"""The parts of a run can be used apart: a run as a function, the loop with another method, and inference alone."""

import json
import os
import signal
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import pytest
import ray
import torch

import trainer.run
from rlcore.batching.batch import Batch
from rlcore.errors import RunFailed
from tests.support.inputs import inputs_of
from tests.support.modeling import plain
from tests.support.modeling.models import open_plain
from tests.support.settings import FLOAT32, launch_of, sums, write_rows
from tests.support.workers import borrowing, read_lines
from trainer.checkpoints.run_folder import RunFolder
from trainer.evaluation.best_model import BestModel, HeldOutScore, Validation
from trainer.inference import Inference
from trainer.methods.interface import StepParts
from trainer.observability.console import Console, Log
from trainer.observability.stopwatch import Stopwatch
from trainer.rollout.spec import validation_spec
from trainer.setup.restarts import Restarts
from trainer.setup.worker_groups import WorkerGroupStarter
from trainer.signals import Signals
from trainer.update.updater import Updater

DEMONSTRATIONS = [([5, 6], [7, 8, 9]), ([10], [11, 12]), ([13, 14, 15], [16])]
RATE = 0.01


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


@dataclass(frozen=True)
class CrossEntropy:
    def prepare(self, mini_batch, seed):
        mask = mini_batch.loss_mask
        return mini_batch.with_columns(weights=mask / mask.sum(), live=mask)

    def __call__(self, outputs, columns):
        loss = -(outputs[0] * columns["weights"]).sum()
        return loss, {"train/loss": loss}


class Supervised:
    """A training method that is its own source, learner and observer."""

    fails_at = None

    def __init__(self, settings, total_steps, starter, **_):
        self.settings, self.total_steps, self.starter = settings, total_steps, starter

    def start_workers(self, _):
        return self.starter.shared()

    @contextmanager
    def open_parts(self, groups, start, timed):
        self.taken = start.place
        self.updater = Updater(groups.workers, "actor", self.settings.actor_rollout_ref.actor, 0, self.total_steps)
        yield StepParts(self, self, self, lambda step: Validation({}, HeldOutScore(step=step, value=-abs(step - 1))))

    def take(self):
        if self.taken == self.fails_at:
            raise RunFailed("the data is gone")
        prompt, response = DEMONSTRATIONS[self.taken]
        self.taken += 1
        return Batch.from_rows([prompt], [response], [0])

    def place(self):
        return {"place": self.taken}

    def learn(self, step, batch):
        return self.updater.update(batch, [0], CrossEntropy(), step)

    @property
    def optimizer_steps(self):
        return self.updater.optimizer_steps

    def nothing(self, *_):
        return {}

    publish_weights = state = before_update = record = speed = nothing


def test_the_loop_trains_saves_and_resumes_a_supervised_method(run, model_path, monkeypatch, tmp_path):
    monkeypatch.setattr(trainer.run, "ReinforcementLearning", Supervised)
    settings = [
        f"actor.optim={{lr: {RATE}, weight_decay: 0}}",
        "actor.grad_clip=1000",
        f"data.val_files={write_rows(tmp_path, sums(1), 'test')}",
        "trainer.test_freq=1",
        "trainer.total_training_steps=3",
    ]
    with monkeypatch.context() as patch, pytest.raises(RunFailed, match="the data is gone"):
        patch.setattr(Supervised, "fails_at", 2)
        run(*settings)
    folder = run(*settings)
    assert run.calls.count("step") == 1

    model = open_plain(model_path())
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0)
    losses = []
    for prompt, response in DEMONSTRATIONS:
        loss = -plain.logprobs(model, prompt, response).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    logged = [line["train/loss"] for line in read_lines(folder / "metrics.jsonl") if line["step"]]
    assert logged == pytest.approx(losses, rel=1e-3)
    assert json.loads((folder / "best/score.json").read_text())["step"] == 1 and (folder / "report.html").exists()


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
