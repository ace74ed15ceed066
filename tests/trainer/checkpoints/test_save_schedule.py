"""When checkpoints are due, and how much of the disk they may take."""

import shutil

import pytest

from rlcore.errors import UserError
from tests.support.settings import settings_of
from trainer.checkpoints.disk_budget import DiskBudget
from trainer.checkpoints.schedule import SaveSchedule
from trainer.checkpoints.store import CheckpointStore

GIB = 2**30


def simulate(*overrides, steps, step_seconds, save_seconds=1):
    """Returns the steps that are saved, and the share of the time that saving takes."""
    now = 0
    schedule = SaveSchedule(settings_of(*overrides).trainer, steps, clock=lambda: now)
    saved = []
    for step in range(1, steps + 1):
        now += step_seconds
        if schedule.end_step(step, has_checkpoint=bool(saved)):
            now += save_seconds
            schedule.note_save(save_seconds)
            saved.append(step)
    return saved, len(saved) * save_seconds / now


def test_no_more_than_the_interval_passes_between_checkpoints():
    assert simulate(steps=10, step_seconds=4 * 60)[0] == [3, 6, 9, 10]
    assert simulate("trainer.autosave_minutes=0.5", steps=3, step_seconds=40)[0] == [1, 2, 3]


def test_a_regular_checkpoint_starts_the_interval_again():
    assert simulate("trainer.save_freq=5", steps=12, step_seconds=4 * 60)[0] == [3, 5, 8, 10, 12]


def test_a_short_run_and_one_with_autosave_off_save_nothing():
    assert simulate(steps=10, step_seconds=10)[0] == []
    assert simulate("trainer.autosave_minutes=0", steps=10, step_seconds=3600)[0] == []


def test_only_the_default_interval_stretches_where_saving_is_slow():
    day = {"steps": 1440, "step_seconds": 60, "save_seconds": 120}
    assert 0.01 < simulate(**day)[1] < 0.02
    assert simulate("trainer.autosave_minutes=10", **day)[0][:2] == [9, 18]


@pytest.fixture
def budget(tmp_path, monkeypatch):
    """For a model of 2 GiB, whose checkpoints take 12."""

    def budget(free_gib, *overrides):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, int(free_gib * GIB)))
        settings = settings_of(*overrides)
        return DiskBudget(CheckpointStore(tmp_path), settings.trainer, settings.keeps_best, 12 * GIB, 2 * GIB)

    return budget


@pytest.mark.parametrize(
    ("overrides", "needed_gib", "words"),
    [
        ("", 26, "room for 2 checkpoints.*\n.*trainer.autosave_minutes=0"),
        ("trainer.autosave_minutes=0", 2, "2 GiB in final/"),
        ("trainer.autosave_minutes=0 trainer.test_freq=1 data.val_files=v", 4, "each of best/ and final/"),
        ("trainer.autosave_minutes=0 trainer.save_freq=100", 14, "trainer.save_freq=-1"),
    ],
)
def test_a_disk_without_room_for_the_result_is_refused(budget, caplog, overrides, needed_gib, words):
    budget(needed_gib + 0.1, *overrides.split()).check(0, 10)
    assert not caplog.messages
    with pytest.raises(UserError, match=f"needs {needed_gib} GiB.*\n?.*{words}"):
        budget(needed_gib - 0.1, *overrides.split()).check(0, 10)


def test_regular_checkpoints_may_not_take_the_room_of_the_result(budget):
    assert budget(38.1, "trainer.save_freq=1").has_room_for_regular_checkpoint()
    assert not budget(37.9, "trainer.save_freq=1").has_room_for_regular_checkpoint()
