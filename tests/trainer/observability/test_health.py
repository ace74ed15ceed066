"""What a run does about its findings."""

import pytest
import torch
from safetensors.torch import load_file

from rlcore.errors import RunStopped
from tests.support.checkpoints import flip_a_byte
from tests.support.settings import sums, write_rows
from tests.support.workers import read_lines
from trainer.health import monitor

STEPS = ["trainer.total_training_steps=9", "actor.optim.lr=0.001", "trainer.save_freq=2", "data.train_batch_size=6"]
MARKUP = "[red]<b>\x1b[2J"


@pytest.fixture
def loops_from_step_6(monkeypatch):
    """Makes the samples count as looping from there on, while the rate is over `.safe_scale` of the set one."""
    measure = monitor.Monitor.begin_step

    def measured(self):
        is_sick = (self._curves.step >= 5 or self._conditions_changed) and self.lr_scale > measured.safe_scale
        measured.share = float(is_sick)
        return measure(self)

    measured.safe_scale = 0.5
    monkeypatch.setattr(monitor.Monitor, "begin_step", measured)
    monkeypatch.setattr("trainer.observability.metrics.loops", lambda _: measured.share)
    return measured


def findings(folder):
    return [(f["step"], f["kind"], f.get("rollback")) for f in read_lines(folder / "findings.jsonl")]


def test_a_finding_is_said_once_even_across_a_resume_and_never_ends_a_run(run, capsys):
    reward = f"import random\ndef compute_score(**_):\n    return {{'score': random.random(), {MARKUP!r}: 0}}\n"
    settings = ["health.action=stop", "trainer.save_freq=21", "data.max_response_length=3", "rollout.ignore_eos=true"]
    for steps in (21, 23):
        folder = run(*settings, f"trainer.total_training_steps={steps}", reward=reward)
    (finding,) = read_lines(folder / "findings.jsonl")
    assert (finding["step"], finding["kind"], finding["subject"]) == (
        20,
        "dead_reward",
        MARKUP.replace("\x1b", "\\x1b"),
    )
    output = capsys.readouterr().out
    assert output.count("Finding: dead_reward at step 20") == 1 and "[red]<b>" in output and "\x1b" not in output
    assert "A sample:" in output and "dead_reward at step 20" in (folder / "report.html").read_text()


def test_warn_goes_on_and_stop_saves(run, loops_from_step_6):
    warned = run(*STEPS, name="warned")
    assert findings(warned) == [(6, "repetition", None)]
    assert (warned / "final").exists()
    with pytest.raises(RunStopped, match=r"collapsed at step 6, by repetition.*healthy up to step 4"):
        run(*STEPS, "health.action=stop", "trainer.max_actor_ckpt_to_keep=1")
    folder = warned.with_name("run")
    assert {path.name for path in folder.glob("global_step_*")} == {"global_step_4", "global_step_6"}
    assert "Collapsed" in (folder / "report.html").read_text() and not (folder / "final").exists()
    run(*STEPS, "health.action=rollback")
    assert findings(folder) == [(6, "repetition", 1)]
    assert read_lines(folder / "earlier/1/metrics.jsonl")[-1]["step"] == 6  # so it went back at once


def test_a_resume_with_another_length_limit_is_judged_afresh(run, loops_from_step_6):
    run(*STEPS, "trainer.total_training_steps=5")
    folder = run(*STEPS, "health.action=stop", "data.max_response_length=13")
    assert not findings(folder)
    assert [line["step"] for line in read_lines(folder / "metrics.jsonl") if "training/conditions_changed" in line] == [
        6
    ]


def test_a_rollback_goes_on_from_before_the_trouble_at_a_lower_rate(run, loops_from_step_6, tmp_path):
    held_out = [f"data.val_files={write_rows(tmp_path, sums(1), 'test')}", "trainer.test_freq=3"]
    folder = run(*STEPS, *held_out, "health.action=rollback", "trainer.max_actor_ckpt_to_keep=1")
    assert findings(folder) == [(6, "repetition", 1)] and (folder / "best").exists()
    rates = [(line["step"], line["actor/lr"]) for line in read_lines(folder / "metrics.jsonl")[1:]]
    assert rates == [(step, 0.001 if step <= 4 else 0.00025) for step in range(1, 10)]
    assert read_lines(folder / "earlier/1/metrics.jsonl")[-1]["step"] == 6

    run(*STEPS, "trainer.total_training_steps=4", name="by_hand")
    by_hand = run(*STEPS, "actor.optim.lr=0.00025", name="by_hand")
    torch.testing.assert_close(*(load_file(f / "final/model.safetensors") for f in (folder, by_hand)), atol=0, rtol=0)

    (folder / "findings.jsonl").unlink()  # the checkpoint has the rollback too
    run(*STEPS, *held_out, "health.action=rollback", "trainer.total_training_steps=10")
    assert read_lines(folder / "metrics.jsonl")[-1]["actor/lr"] == 0.00025


@pytest.mark.slow
def test_a_rollback_passes_over_a_damaged_checkpoint(run, loops_from_step_6, tmp_path, capsys):
    with pytest.raises(RunStopped):
        run(*STEPS, "health.action=stop", name="stopped")
    (damaged,) = tmp_path.glob("stopped/global_step_4/actor/*.distcp")
    flip_a_byte(damaged)
    folder = run(*STEPS, "health.action=rollback", "trainer.max_restarts=0", name="stopped")
    output = capsys.readouterr().out
    assert "Falling back to the checkpoint of step 2" in output and "Resuming from step 2" in output
    assert (folder / "global_step_4.damaged-1").exists() and (folder / "final").exists()


def test_rollbacks_are_bounded_and_go_to_the_start_with_no_checkpoint(run, loops_from_step_6, tmp_path, capsys):
    loops_from_step_6.safe_scale = 0
    with pytest.raises(RunStopped, match=r"health\.max_rollbacks=1 ends it"):
        run(*STEPS, "trainer.save_freq=-1", "health.action=rollback", "health.max_rollbacks=1")
    assert findings(tmp_path / "run") == [(6, "repetition", 1), (6, "repetition", None)]
    assert "goes back to step 0" in capsys.readouterr().out
