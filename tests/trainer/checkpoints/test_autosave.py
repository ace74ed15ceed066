"""A run keeps its work by default: recovery checkpoints, through the whole driver on shared workers."""

import os
import shutil
import signal

import pytest

from rlcore.checkpoint import Checkpoint
from rlcore.errors import RunFailed, UserError, WorkersLost
from tests.support.checkpoints import assert_same_run, figures, saved, weights
from tests.support.workers import Borrowed
from trainer.checkpoints.disk_budget import DiskBudget
from trainer.checkpoints.saver import Saver
from trainer.signals import Signals
from trainer.update.learner import PolicyGradientLearner

THREE_STEPS = ["trainer.total_training_steps=3", "actor.optim.lr=0.003", "actor.ppo_mini_batch_size=2"]
EVERY_STEP = "trainer.autosave_minutes=1e-9"
# A step has 12 samples, so the reward fails from step 3 on for as long as the file `down` exists.
FAILS_FROM_STEP_3 = """
import itertools, pathlib, zlib
calls = itertools.count()
def compute_score(solution_str, **_):
    if next(calls) >= 24 and pathlib.Path(__file__).with_name("down").exists():
        raise RuntimeError("the judge is down")
    return zlib.crc32(solution_str.encode()) % 5 / 4
"""


def fail_call(monkeypatch, method, number, error):
    """Makes the `number`-th call of a worker method raise, once."""
    real_call = Borrowed.call

    def call(group, called, *arguments):
        if called.__name__ == method and group.calls.count(method) == number - 1:
            monkeypatch.setattr(Borrowed, "call", real_call)
            raise error
        return real_call(group, called, *arguments)

    monkeypatch.setattr(Borrowed, "call", call)


def test_an_error_saves_the_last_completed_step_and_the_same_command_resumes(run, tmp_path, monkeypatch):
    unbroken = run(*THREE_STEPS, name="unbroken")
    (tmp_path / "down").touch()
    with pytest.raises(UserError, match="the judge is down"):
        run(*THREE_STEPS, reward=FAILS_FROM_STEP_3)
    assert saved(tmp_path / "run") == ["2"]
    (tmp_path / "down").unlink()
    assert_same_run(run(*THREE_STEPS, reward=FAILS_FROM_STEP_3), unbroken)
    assert saved(tmp_path / "run") == ["3"]

    # A step is complete with its last optimizer step, so an error in the weight sync after it does not cost it.
    fail_call(monkeypatch, "start_generating", 3, RunFailed("the engine refused the weights"))
    with pytest.raises(RunFailed):
        run(*THREE_STEPS, name="sync")
    assert saved(tmp_path / "sync") == ["2"]
    resumed = run(*THREE_STEPS, name="sync")
    assert [line["step"] for line in figures(resumed)] == [1, 2, 3]
    assert all((weights(resumed)[name] == tensor).all() for name, tensor in weights(unbroken).items())


def test_an_error_in_the_middle_of_an_update_keeps_the_previous_checkpoint(run, tmp_path, monkeypatch, capsys):
    fail_call(monkeypatch, "backward", 8, RunFailed("a bug"))  # the second mini-batch of step 4
    with pytest.raises(RunFailed, match="a bug"):
        run(*THREE_STEPS, "trainer.total_training_steps=4", "trainer.save_freq=2")
    assert saved(tmp_path / "run") == ["2"]
    assert "middle of the update of step 4. The last checkpoint is of step 2" in capsys.readouterr().out


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_loss_that_raises_inside_a_pass_leaves_a_checkpoint_that_resumes_exactly(run, tmp_path, monkeypatch, workers):
    (tmp_path / "plugin.py").write_text(PLUGIN.replace("FLAG", str(tmp_path / "broken")))
    settings = [*THREE_STEPS, f"trainer.plugins={tmp_path}/plugin.py", "actor.policy_loss.loss_mode=fragile"]
    unbroken = run(*settings, name="unbroken", workers=workers)
    real_learn = PolicyGradientLearner.learn

    def learn(learner, step, samples):
        if step == 3:
            monkeypatch.setattr(PolicyGradientLearner, "learn", real_learn)
            (tmp_path / "broken").touch()
        return real_learn(learner, step, samples)

    monkeypatch.setattr(PolicyGradientLearner, "learn", learn)
    with pytest.raises((RunFailed, UserError), match="a bug in the loss"):
        run(*settings, workers=workers)
    assert saved(tmp_path / "run") == ["2"]
    (tmp_path / "broken").unlink()
    assert_same_run(run(*settings, workers=workers), unbroken)


PLUGIN = """
import os
from rlcore import plugins
@plugins.policy_loss("fragile")
def fragile(inputs, settings):
    if os.path.exists("FLAG"):
        raise ValueError("a bug in the loss")
    return plugins.PolicyOutputs(-inputs.advantages * inputs.log_ratio.exp(), {})
"""


def test_a_dead_worker_goes_back_to_the_recovery_checkpoint(run, monkeypatch, capsys):
    real_learn = PolicyGradientLearner.learn

    def learn(learner, step, samples):
        if step == 3:
            monkeypatch.setattr(PolicyGradientLearner, "learn", real_learn)
            raise WorkersLost("a worker died.")
        return real_learn(learner, step, samples)

    monkeypatch.setattr(PolicyGradientLearner, "learn", learn)
    folder = run(*THREE_STEPS, EVERY_STEP)
    assert "Restart 1 of 2, from step 2" in capsys.readouterr().out
    assert saved(folder) == ["3"] and not Checkpoint.open(folder / "global_step_3").manifest.recovery


def test_recovery_checkpoints_replace_each_other_and_do_not_count_as_kept(run, tmp_path, monkeypatch):
    real_write = Saver._write
    after_each_save = []

    def write(saver, manifest):
        fault = real_write(saver, manifest)
        after_each_save.append("".join(saved(tmp_path / "run")))
        return fault

    monkeypatch.setattr(Saver, "_write", write)
    run("trainer.total_training_steps=7", "trainer.save_freq=3", "trainer.max_actor_ckpt_to_keep=1", EVERY_STEP)
    assert after_each_save == ["1", "2", "3", "34", "35", "6", "7"]


def test_the_recovery_checkpoint_that_a_launch_names_stays(run, tmp_path, monkeypatch):
    fail_call(monkeypatch, "sleep", 2, RunFailed("a bug"))
    with pytest.raises(RunFailed):
        run(*THREE_STEPS)
    named = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path}/run/global_step_1"]
    assert saved(run(*THREE_STEPS, *named, EVERY_STEP)) == ["1", "3"]


def test_a_final_model_that_cannot_be_written_leaves_a_checkpoint(run, tmp_path, monkeypatch):
    fail_call(monkeypatch, "export", 1, UserError("Cannot write final"))
    with pytest.raises(UserError, match="Cannot write final"):
        run()
    assert saved(tmp_path / "run") == ["1"]


def test_a_disk_with_no_room_for_the_model_is_refused_before_training(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(10**9, 10**9, 10**4))
    with pytest.raises(UserError, match=r"(?s)The model takes [\d.]+ MiB.*trainer.autosave_minutes=0"):
        run()
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_on_a_nearly_full_disk_regular_checkpoints_and_samples_give_way(run, monkeypatch, capsys):
    monkeypatch.setattr(DiskBudget, "spare_bytes", lambda _: -1)
    folder = run(*THREE_STEPS, "trainer.save_freq=1")
    assert "[disk_nearly_full]" in capsys.readouterr().out
    assert saved(folder) == ["3"] and weights(folder) and not list((folder / "rollouts").iterdir())


@pytest.fixture
def disposition():
    """Sets what a signal does for the test alone."""
    earlier = {}
    yield lambda number, handler: earlier.update({number: signal.signal(number, handler)})
    for number, handler in earlier.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_signal_that_would_end_the_process_waits_for_a_safe_point(disposition, name):
    number = getattr(signal, name)
    disposition(number, signal.SIG_DFL)
    signals = Signals()
    reached = []
    with pytest.raises(SystemExit, match=str(128 + number)), signals.handled(), signals.deferred():
        assert signal.getsignal(number) != signal.SIG_DFL
        os.kill(os.getpid(), number)
        reached.append("the end of the update")
        with signals.safe_point():
            reached.append("the next step")
    assert reached == ["the end of the update"]


def test_under_nohup_a_hangup_is_ignored(disposition):
    disposition(signal.SIGHUP, signal.SIG_IGN)
    signals = Signals()
    with signals.handled():
        os.kill(os.getpid(), signal.SIGHUP)
    assert signals.received is None
