from contextlib import suppress

import pytest
import yaml

from rlcore.errors import UserError
from rlcore.settings.parse import parse_launch
from tests.support.settings import settings_of
from trainer.checkpoints.run_folder import RunFolder
from trainer.observability.metrics_file import MetricsFile


def test_an_earlier_run_is_moved_aside_and_a_running_one_left_alone(tmp_path):
    settings = settings_of(f"trainer.default_local_dir={tmp_path}", "actor.optim.lr=3e-7")
    for number in range(3):
        with RunFolder(settings) as folder:
            folder.metrics.append(number, {})
            folder.write_samples("rollouts", 1, [{"run": number}])
            with pytest.raises(UserError, match="Another run is writing"):
                RunFolder(settings)
    for number, place in enumerate(["earlier/1", "earlier/2", "."]):
        assert (tmp_path / place / "metrics.jsonl").read_text() == f'{{"step": {number}}}\n'
        assert (tmp_path / place / "rollouts/1.jsonl").read_text() == f'{{"run": {number}}}\n'
    assert parse_launch(yaml.safe_load((tmp_path / "config.yaml").read_text())).settings == settings


def test_another_runs_samples_are_left_alone(tmp_path):
    first, second = (
        settings_of(f"trainer.default_local_dir={tmp_path}/{name}", f"trainer.rollout_data_dir={tmp_path}/dumps")
        for name in "ab"
    )
    for _ in range(2):
        with RunFolder(first) as folder:
            folder.write_samples("rollouts", 1, [{}])
    with pytest.raises(UserError, match="samples of another run"):
        RunFolder(second)
    assert (tmp_path / "dumps/1.jsonl").exists() and (tmp_path / "a/earlier/1/rollouts/1.jsonl").exists()


def test_files_that_no_run_wrote_are_left_alone(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(UserError, match="no rlcore run wrote"):
        RunFolder(settings_of(f"trainer.default_local_dir={tmp_path}"))
    assert (tmp_path / "config.yaml").read_text() == "mine"
    with pytest.raises(UserError, match="Cannot write the run folder"):
        RunFolder(settings_of(f"trainer.default_local_dir={tmp_path}/config.yaml/run"))


@pytest.mark.parametrize("name", ["final", "best"])
def test_a_run_does_not_move_its_own_model_away(tmp_path, name):
    with (
        RunFolder(settings_of(f"trainer.default_local_dir={tmp_path}")) as folder,
        folder.writing_model(name) as target,
    ):
        target.mkdir()
    with pytest.raises(UserError, match="this run folder's own"):
        RunFolder(settings_of(f"trainer.default_local_dir={tmp_path}", f"model.path={tmp_path}/{name}"))


def test_a_model_that_is_not_written_whole_replaces_nothing(tmp_path):
    with RunFolder(settings_of(f"trainer.default_local_dir={tmp_path}")) as folder:
        for version in "abc":
            with suppress(UserError), folder.writing_model("best") as target:
                target.mkdir()
                (target / "weights").write_text(version)
                if version == "c":
                    raise OSError("the disk is full")
    assert (tmp_path / "best/weights").read_text() == "b" and not (tmp_path / "best.replaced").exists()


def test_validation_samples_move_with_their_run_and_share_no_folder(tmp_path):
    place = [f"trainer.default_local_dir={tmp_path}/run", f"trainer.validation_data_dir={tmp_path}/held_out"]
    for number in range(2):
        with RunFolder(settings_of(*place)) as folder:
            folder.write_samples("validation", 0, [number])
    assert [(tmp_path / f"{at}/0.jsonl").read_text() for at in ("run/earlier/1/validation", "held_out")] == [
        "0\n",
        "1\n",
    ]
    with pytest.raises(UserError, match="are one folder"):
        RunFolder(settings_of(*place, f"trainer.rollout_data_dir={tmp_path}/held_out"))


def test_metrics_that_cannot_be_read_are_not_overwritten(tmp_path):
    text = '{"step": 1, "x": null}\n{"step": 2, "x": 1,5}\n{"step": 3}\n'
    (path := tmp_path / "metrics.jsonl").write_text(text)
    with pytest.raises(UserError, match="Line 2 of"):
        MetricsFile(path).keep_before(3)
    assert path.read_text() == text
