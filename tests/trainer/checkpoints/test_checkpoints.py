"""Saving and resuming, through the whole driver on shared workers."""

import json
import os
import re
import shutil
import signal
import sys
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file

from rlcore.checkpoint import Checkpoint
from rlcore.errors import RunFailed, UserError, WorkersLost
from tests.support.checkpoints import FIXTURE, assert_same_run, figures, flip_a_byte, save_in_pieces, saved, weights
from tests.support.modeling.models import make_model, open_plain, save_model
from tests.support.settings import sums, write_rows
from tests.support.workers import Borrowed, ReusableWorker, samples
from trainer import export
from trainer.evaluation.validator import Validator
from trainer.rollout.buffer import RolloutBuffer
from trainer.update.learner import PolicyGradientLearner
from workers.fsdp import checkpointing
from workers.roles.trainer import Trainer

LEARNING = ["actor.optim.lr=0.003", "actor.optim.lr_scheduler_type=cosine", "actor.ppo_mini_batch_size=2"]
ADAPTIVE_KL = ["algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl={type: adaptive, kl_coef: 0.1, horizon: 20}"]
OFFLOAD = ["actor.fsdp_config.param_offload=true", "actor.fsdp_config.optimizer_offload=true"]


def steps(count, save_every=1):
    return [f"trainer.total_training_steps={count}", f"trainer.save_freq={save_every}", *LEARNING]


def as_if_killed_after(folder, step, name):
    """A copy that has the later steps' metrics and samples, and not their checkpoints."""
    copy = Path(shutil.copytree(folder, folder.parent / name, ignore=shutil.ignore_patterns("final")))
    for later in (number for number in saved(copy) if int(number) > step):
        shutil.rmtree(copy / f"global_step_{later}")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 99, "actor/')
    return name


def test_a_resume_at_or_beside_an_epochs_end_is_the_unbroken_run(run, tmp_path, capsys):
    validation = [f"data.val_files={write_rows(tmp_path, sums(3), 'test')}", "trainer.test_freq=2"]
    settings = [*steps(5), *ADAPTIVE_KL, *validation]
    unbroken = run(*settings, rows=sums(10))  # three steps an epoch
    assert saved(unbroken) == list("12345") and (unbroken / "latest_checkpointed_iteration.txt").read_text() == "5"
    for step in (2, 3, 4, 5):
        resumed = run(
            *settings, *OFFLOAD * (step == 3), rows=sums(10), name=as_if_killed_after(unbroken, step, f"at{step}")
        )
        assert f"Resuming from step {step}" in capsys.readouterr().out
        assert_same_run(resumed, unbroken)  # the gap to the engine too, so it had the checkpoint's weights
        assert samples(resumed, 5) == samples(unbroken, 5)
        ours, theirs = (Checkpoint.open(folder / "global_step_5").manifest.progress for folder in (resumed, unbroken))
        assert ours.length_quantiles == theirs.length_quantiles != []
        assert ours.relative_lengths == theirs.relative_lengths
        assert (resumed / "best/validation.json").read_text() == (unbroken / "best/validation.json").read_text()


@pytest.mark.parametrize(
    ("case", "saving", "loading"),
    [
        ("ppo", 2, 1),
        ("grpo", 1, 2),
        ("lora", 1, 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [("ppo", 1, 2), ("grpo", 2, 1), ("lora", 2, 1)]),
    ],
)
def test_a_checkpoint_loads_on_another_number_of_workers(run, model_path, case, saving, loading):
    own = {"grpo": ADAPTIVE_KL, "ppo": [f"critic.model.path={model_path()}", *OFFLOAD], "lora": ["model.lora_rank=3"]}[
        case
    ]
    unbroken = run(*steps(3), *own, workers=saving)
    resumed = run(*steps(3), *own, workers=loading, name=as_if_killed_after(unbroken, 2, "resumed"))
    torch.testing.assert_close(weights(resumed), weights(unbroken), atol=2e-5, rtol=0)
    assert figures(resumed)[2] == pytest.approx(figures(unbroken)[2], rel=1e-3, abs=1e-5)
    first, second = (Checkpoint.open(folder / "global_step_3").manifest.progress for folder in (unbroken, resumed))
    assert first.model_copy(update={"kl_coefficient": second.kl_coefficient}) == second
    assert (first.kl_coefficient or 0) == pytest.approx(second.kl_coefficient or 0, rel=1e-5)


def test_saving_changes_nothing_even_before_the_first_update(run, model_path):
    settings = [f"critic.model.path={model_path()}", "trainer.critic_warmup=2"]
    never, always = run(*steps(3, -1), *settings, name="never"), run(*steps(3), *settings)
    assert not saved(never)
    assert_same_run(always, never)
    assert_same_run(run(*steps(3), *settings, name=as_if_killed_after(always, 1, "resumed")), never)


def test_a_plugins_random_numbers_repeat_after_a_resume(run, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import torch\nfrom rlcore import plugins\n"
        "@plugins.estimator('noisy')\n"
        "def noisy(rollouts, settings): return torch.randn(len(rollouts.rewards))\n"
    )
    settings = [*steps(2), f"trainer.plugins={tmp_path}/noisy.py", "algorithm.adv_estimator=noisy"]
    unbroken = run(*settings)
    assert_same_run(run(*settings, name=as_if_killed_after(unbroken, 1, "resumed")), unbroken)


def test_a_finished_run_is_left_as_it_is_until_it_is_lengthened(run, capsys):
    folder = run(*steps(2))
    (folder / "final/README.md").write_text("mine")
    run(*steps(2))
    assert not run.calls and "has finished its 2 steps" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"has finished, so the change to .*optim\.lr would do nothing"):
        run(*steps(2), "actor.optim.lr=0.5")
    run(*steps(3))
    assert (folder / "earlier/1/final/README.md").exists() and len(figures(folder)) == 3


def test_a_half_written_checkpoint_is_not_chosen(run, capsys):
    folder = run(*steps(4, 2))
    want = weights(folder)
    (folder / "global_step_4").rename(folder / "global_step_4.partial")
    (folder / "global_step_4.partial/checkpoint.json").unlink()
    run(*steps(4, 2))
    output = capsys.readouterr().out
    assert "Resuming from step 2" in output and "[checkpoint_unfinished]" in output
    assert saved(folder) == ["2", "4"]
    torch.testing.assert_close(weights(folder), want, atol=0, rtol=0)


@pytest.mark.parametrize("file", ["actor/__0_0.distcp", "actor/.metadata", "checkpoint.json", "model/config.json"])
def test_any_damage_to_a_file_is_found(file, tmp_path):
    folder = Path(shutil.copytree(FIXTURE / "ppo/global_step_2", tmp_path / "copy"))
    whole = (folder / file).read_bytes()
    at = whole.index(b'"place": ') + 9 if file == "checkpoint.json" else len(whole) // 2
    for damaged in (whole[:-20], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], b""):
        (folder / file).write_bytes(damaged)
        with pytest.raises(UserError, match=f"{file} is damaged"):
            Checkpoint.open(folder)


def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_kept(run, capsys):
    folder = run(*steps(2))
    want = weights(folder)
    (folder / "global_step_2/actor/__0_0.distcp").write_bytes(b"x")
    run(*steps(2))
    assert "__0_0.distcp is damaged: it has 1 bytes" in capsys.readouterr().out
    assert saved(folder) == ["1", "2", "2.damaged-1"]
    torch.testing.assert_close(weights(folder), want, atol=0, rtol=0)
    (folder / "global_step_1/actor/.metadata").unlink()
    (folder / "global_step_2/checkpoint.json").unlink()
    with pytest.raises(UserError, match=r"(?s)\.metadata is missing.*No checkpoint is intact"):
        run(*steps(2))


@pytest.mark.parametrize("file", ["actor/.metadata", "model/config.json"])
def test_the_driver_hashes_the_small_files_and_leaves_the_shards(file, tmp_path):
    folder = Path(shutil.copytree(FIXTURE / "lora/global_step_2", tmp_path / "copy"))
    flip_a_byte(folder / "actor/__0_0.distcp")
    assert Checkpoint.open_lazily(folder).unverified == ("actor/__0_0.distcp", "actor/__1_0.distcp")
    flip_a_byte(folder / file)
    with pytest.raises(UserError, match=f"{file} is damaged"):
        Checkpoint.open_lazily(folder)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "log.txt"}


def test_damage_that_a_worker_finds_costs_no_restart_and_changes_nothing_until_a_load(run, capsys):
    settings = [*steps(2), "trainer.max_restarts=0"]
    folder = run(*settings)
    want = weights(folder)
    shutil.rmtree(folder / "final")
    for step in (1, 2):
        flip_a_byte(folder / f"global_step_{step}/actor/__0_0.distcp")
    before = contents(folder)
    with pytest.raises(UserError, match=r"(?s)step_2.*checksum differs.*step_1.*checksum differs.*No checkpoint is"):
        run(*settings)
    assert contents(folder) == before

    flip_a_byte(folder / "global_step_1/actor/__0_0.distcp")  # which repairs it
    capsys.readouterr()
    run(*settings)
    assert "its checksum differs. Falling back to the checkpoint of step 1." in capsys.readouterr().out
    assert saved(folder) == ["1", "2", "2.damaged-1"]
    torch.testing.assert_close(weights(folder), want, atol=0, rtol=0)


def test_a_restart_passes_over_a_damaged_checkpoint_and_later_trusts_its_replacement(
    run, group_of, tmp_path, monkeypatch, capsys
):
    real_learn = PolicyGradientLearner.learn
    losses = []

    def learn(learner, step, samples):
        if step == 3 and len(losses) < 2:
            if not losses:
                flip_a_byte(tmp_path / "run/global_step_2/actor/__0_0.distcp")
            losses.append(step)
            raise WorkersLost("a worker died.")
        return real_learn(learner, step, samples)

    monkeypatch.setattr(PolicyGradientLearner, "learn", learn)
    with saving_in_pieces(group_of(1)):  # so that step 2 is on the disk when step 3 begins
        folder = run(*steps(3), "trainer.max_restarts=2")
    assert re.findall(r"Resuming from step (\d)", capsys.readouterr().out) == ["1", "2"]
    assert saved(folder) == ["1", "2", "2.damaged-1", "3"]


def test_a_damaged_checkpoint_is_refused_by_path_by_validation_and_by_export(run, tmp_path, monkeypatch, capsys):
    folder = Path(shutil.copytree(FIXTURE / "lora", tmp_path / "run"))
    other = Path(shutil.copytree(FIXTURE / "lora", tmp_path / "other"))
    flip_a_byte(folder / "global_step_2/actor/__1_0.distcp")
    settings = fixture_settings("lora")
    by_path = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={folder}/global_step_2"]
    for name, overrides in [("new", by_path), ("other", by_path), ("run", ["trainer.val_only=true"])]:
        with pytest.raises(UserError, match=r"__1_0\.distcp is damaged"):
            run(*settings, f"data.val_files={FIXTURE}/data.jsonl", *overrides, name=name)
    assert saved(other) == ["2"] and not (other / "earlier").exists()
    with pytest.raises(SystemExit, match="2"):
        run_export(monkeypatch, folder, tmp_path / "out", "--base_model", FIXTURE / "model")
    assert "__1_0.distcp is damaged" in capsys.readouterr().err


@contextmanager
def saving_in_pieces(group):
    call = group.call

    def call_in_pieces(method, *arguments):
        if method is Trainer.stage_checkpoint:
            call(ReusableWorker.run, save_in_pieces)
        return call(method, *arguments)

    with mock.patch.object(group, "call", call_in_pieces):
        yield


def test_training_waits_for_a_save_in_pieces_which_follows_the_steps_metrics(run, group_of, tmp_path, monkeypatch):
    group = group_of(1)
    folder = tmp_path / "run"
    real_call_aside = group.call_aside
    real_take = RolloutBuffer.take
    events = []

    def call_aside(*arguments):
        events.append(("write", figures(folder)[-1]["step"]))
        return real_call_aside(*arguments)

    def take(buffer):
        events.append(("generate", saved(folder)))
        return real_take(buffer)

    monkeypatch.setattr(group, "call_aside", call_aside)
    monkeypatch.setattr(RolloutBuffer, "take", take)
    with saving_in_pieces(group):
        run(*steps(2))
    assert events == [("generate", []), ("write", 1), ("generate", ["1"]), ("write", 2)]


def test_a_save_in_pieces_that_hangs_counts_as_lost_workers(run, group_of, monkeypatch):
    released = threading.Event()

    def hang(*_):
        released.wait()
        raise WorkersLost("the group was closed.")

    monkeypatch.setattr(group_of(1), "call_aside", hang)
    monkeypatch.setattr(Borrowed, "close", lambda _: released.set())
    with saving_in_pieces(group_of(1)), pytest.raises(RunFailed, match="files have not grown for 1 s"):
        run(*steps(2), "actor_rollout_ref.nccl_timeout=1", "trainer.max_restarts=0")


def fill_the_disk(_, full):
    """/dev/full takes the place of the rank's file, and refuses every write as a full disk does."""
    real = checkpointing.__dict__.setdefault("real_write", checkpointing.write_shards)

    def write(tensors, get_shard, folder, group):
        folder.mkdir(parents=True, exist_ok=True)
        if torch.distributed.get_rank() == 1:
            (folder / "__1_0.distcp").symlink_to("/dev/full")
        return real(tensors, get_shard, folder, group)

    checkpointing.write_shards = write if full else real


@pytest.mark.parametrize("in_pieces", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_full_disk_leaves_the_last_checkpoint_and_rotation_goes_on_afterwards(run, group_of, capsys, in_pieces):
    keep = "trainer.max_actor_ckpt_to_keep=1"
    folder = run(*steps(2), keep, workers=2)
    assert saved(folder) == ["2"]
    group_of(2).call(ReusableWorker.run, fill_the_disk, True)
    try:
        with saving_in_pieces(group_of(2)) if in_pieces else nullcontext():
            run(*steps(3), keep, workers=2)
    finally:
        group_of(2).call(ReusableWorker.run, fill_the_disk, False)
    output = capsys.readouterr().out
    assert (
        "step 3 was not written" in output and "No space left on device. The checkpoint of step 2 is intact" in output
    )
    assert saved(folder) == ["2"]
    run(*steps(3), keep)
    assert "Resuming from step 2" in capsys.readouterr().out and saved(folder) == ["3"]


def test_data_and_models_are_known_by_their_content(run, tmp_path, model_path, capsys):
    folder = run(*steps(1))
    before = contents(folder)
    for overrides, rows, words in [
        ([], sums(7), "other data"),
        ([f"model.path={save_model(tmp_path / 'other', make_model(seed=1))}"], None, "another model"),
        (["model.lora_rank=2"], None, "lora_rank=0, and with 2 it is another model"),
    ]:
        with pytest.raises(UserError, match=words):
            run(*steps(2), *overrides, rows=rows)
    assert all(path.read_bytes() == content for path, content in before.items())

    (tmp_path / "moved.jsonl").write_text("".join(json.dumps(row) + "\n" for row in sums(6)))
    moved = [f"data.train_files={tmp_path}/moved.jsonl", f"model.path={shutil.copytree(model_path(), tmp_path / 'm')}"]
    run(*steps(2), *moved, "actor.optim.lr=0.5", "actor.optim.lr_scheduler_type=constant", "data.train_batch_size=2")
    assert "actor_rollout_ref.actor.optim.lr: 0.003 -> 0.5" in capsys.readouterr().out
    assert figures(folder)[1]["actor/lr"] == 0.5 and {sample["group"] for sample in samples(folder, 2)} == {3, 4}
    with pytest.raises(UserError, match="past this run's last step"):
        run(*steps(1))


@pytest.mark.parametrize("mode", ["auto", "disable"])
def test_a_checkpoint_of_verls_is_left_alone(run, tmp_path, mode):
    (theirs := tmp_path / "run/global_step_20/actor").mkdir(parents=True)
    (theirs / "model_world_size_8_rank_0.pt").write_text("theirs")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("20")
    with pytest.raises(UserError, match=r"(?s)not a checkpoint of rlcore's.*verl\.model_merger.*model\.path=MERGED"):
        run(*steps(1), f"trainer.resume_mode={mode}")
    assert len(list((tmp_path / "run").rglob("*"))) == 4


def test_disable_moves_the_run_aside_and_a_path_picks_any_checkpoint(run, capsys):
    folder = run(*steps(3))
    run(*steps(3, 2), "trainer.resume_mode=disable")
    earlier = folder / "earlier/1"
    assert (saved(folder), saved(earlier)) == (["2", "3"], ["1", "2", "3"])
    by_path = ["trainer.resume_mode=resume_path", "trainer.max_actor_ckpt_to_keep=1"]
    other = run(*steps(3), *by_path, f"trainer.resume_from_path={earlier}/global_step_1", name="other")
    assert figures(other) == figures(earlier)[1:] and saved(other) == ["3"]
    run(*steps(4), *by_path, f"trainer.resume_from_path={earlier}/global_step_1", name="other")
    assert "Resuming from step 3" in capsys.readouterr().out  # as after a requeue
    (link := folder.parent / "link").symlink_to(folder / "global_step_2")
    run(*steps(3), *by_path, f"trainer.resume_from_path={link}")
    assert samples(folder / "earlier/2", 3) == samples(folder, 3)
    assert (saved(folder), saved(folder / "earlier/2")) == (["2", "3"], ["3"])
    assert_same_run(folder, earlier)


@pytest.mark.parametrize(
    ("owner", "method", "call", "logged"),
    [
        (PolicyGradientLearner, "learn", 2, [0, 1]),
        (Validator, "validate", 2, [0, 1]),
        (RolloutBuffer, "take", 3, [0, 1, 2]),
    ],
)
def test_a_signal_saves_at_the_nearest_safe_point(run, tmp_path, monkeypatch, owner, method, call, logged):
    settings = [*steps(3, -1), f"data.val_files={write_rows(tmp_path, sums(3), 'test')}", "trainer.test_freq=2"]
    unbroken, real, calls = run(*settings, name="unbroken"), getattr(owner, method), []

    def signalling(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(*arguments)

    monkeypatch.setattr(owner, method, signalling)
    with pytest.raises(SystemExit, match="143"):
        run(*settings)
    assert saved(tmp_path / "run") == ["2"] and [line["step"] for line in figures(tmp_path / "run")] == logged
    assert_same_run(run(*settings), unbroken)
    assert saved(tmp_path / "run") == ["3"]  # the signal's was a recovery checkpoint


def test_a_second_sigint_exits_at_once(run, tmp_path, monkeypatch):
    def twice(_, step, samples):
        for _ in range(2 * (step == 2)):
            os.kill(os.getpid(), signal.SIGINT)
        return {}

    monkeypatch.setattr(PolicyGradientLearner, "learn", twice)
    with pytest.raises(SystemExit, match="130"):
        run(*steps(3, -1))
    assert not saved(tmp_path / "run") and len(figures(tmp_path / "run")) == 1


def test_validation_alone_takes_the_folders_checkpoint_unless_the_model_is_another(run, tmp_path):
    validation = f"data.val_files={write_rows(tmp_path, sums(5), 'test')}"
    folder = run(*steps(2), validation, "trainer.test_freq=2", "actor.optim.lr=0.03")
    first, _, last = ({k: v for k, v in line.items() if k.startswith(("val", "step"))} for line in figures(folder))
    for overrides, want in [
        ([], last),
        (["trainer.resume_mode=disable"], first),
        ([f"model.path={folder}/final"], last | {"step": 0}),
    ]:
        run(validation, "trainer.val_only=true", *overrides)
        assert figures(folder / "val_only") == [want]


def run_export(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["export", *map(str, arguments)])
    export.main()


@pytest.mark.parametrize("case", ["llama", "gpt_oss", "lora"])
def test_an_exported_checkpoint_is_the_runs_final_model(run, model_path, tmp_path, monkeypatch, case):
    base = shutil.copytree(model_path("llama" if case == "lora" else case), tmp_path / "base")
    folder = run(*steps(2), f"model.path={base}", *["model.lora_rank=2"] * (case == "lora"), workers=2)
    moved = Path(base).rename(tmp_path / "moved")
    run_export(monkeypatch, folder, tmp_path / "out", *["--base_model", moved] * (case == "lora"))
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), weights(folder), atol=1e-7, rtol=0)
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in (folder / "final").iterdir()}
    if case == "lora":
        merged = PeftModel.from_pretrained(open_plain(moved), tmp_path / "out/lora_adapter").merge_and_unload()
        torch.testing.assert_close(merged.state_dict(), open_plain(tmp_path / "out").state_dict())
    for target in (tmp_path / "out", folder / "global_step_1/merged"):
        with pytest.raises(SystemExit, match="2"):
            run_export(monkeypatch, folder, target)


@pytest.mark.parametrize("case", ["ppo", "lora"])
def test_format_1_opens_whole(run, tmp_path, monkeypatch, case):
    """Never write these fixtures again: they stand for what users have stored."""
    folder, settings = Path(shutil.copytree(FIXTURE / case, tmp_path / "run")), fixture_settings(case)
    run_export(monkeypatch, folder, tmp_path / "out", "--base_model", FIXTURE / "model")
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), load_file(folder / "at_2.safetensors"))
    run(*settings)
    torch.testing.assert_close(weights(folder), load_file(folder / "at_3.safetensors"), atol=2e-5, rtol=0)
    assert [line["step"] for line in figures(folder)] == [1, 2, 3]


def fixture_settings(case):
    own = [f"critic.model.path={FIXTURE}/model", *ADAPTIVE_KL] if case == "ppo" else ["model.lora_rank=2"]
    return [*steps(3, 2), f"model.path={FIXTURE}/model", f"data.train_files={FIXTURE}/data.jsonl", *own]


def test_a_later_format_asks_for_an_upgrade(tmp_path):
    (tmp_path / "checkpoint.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match=r"format 2, and this rlcore reads up to 1\. Upgrade"):
        Checkpoint.open(tmp_path)
