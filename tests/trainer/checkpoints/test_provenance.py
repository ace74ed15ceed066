"""A run folder's results belong to the model and the reward that a launch names."""

import json
import shutil

import pytest

from rlcore.checkpoint import Checkpoint
from rlcore.errors import UserError
from rlcore.settings.schema import Settings
from tests.support.checkpoints import FIXTURE, figures, saved
from tests.support.modeling.models import make_model, save_model
from tests.support.reward_pools import NOISE
from tests.support.settings import sums, write_rows
from trainer.checkpoints.input_digests import _of_weight_files
from trainer.checkpoints.resume import changes_reward_meaning

HELD_OUT = "val-core/arithmetic/reward/mean@1"
USES_A_NEIGHBOUR = "from provenance_scale import SCALE\n" + NOISE.replace("/ 4", "/ 4 * SCALE")


@pytest.mark.parametrize("lora_rank", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_validating_a_finished_run_without_checkpoints_scores_its_final_model(run, tmp_path, model_path, lora_rank):
    model = shutil.copytree(model_path(), tmp_path / "model")
    held_out = write_rows(tmp_path, sums(8), "test")
    settings = [f"model.path={model}", f"model.lora_rank={lora_rank}", f"data.val_files={held_out}"]
    settings += ["trainer.test_freq=1", "actor.optim.lr=0.05"]
    folder = run(*settings)
    before, after = figures(folder)
    assert not saved(folder) and before[HELD_OUT] != after[HELD_OUT]

    def validate():
        run(*settings, "trainer.val_only=true")
        (line,) = figures(folder / "val_only")
        return line["step"], line[HELD_OUT]

    assert validate() == (1, after[HELD_OUT])
    origin = (folder / "final/origin.json").rename(tmp_path / "origin.json")  # as in a folder of the first release
    assert validate() == (1, after[HELD_OUT])
    origin.rename(folder / "final/origin.json")
    shutil.rmtree(model)
    save_model(model, make_model(seed=1))
    assert validate()[0] == 0


def test_a_finished_run_is_refused_once_what_it_read_has_changed(run, tmp_path, model_path, capsys):
    model = shutil.copytree(model_path(), tmp_path / "model")
    neighbour = tmp_path / "provenance_scale.py"
    neighbour.write_text("SCALE = 1")
    held_out = write_rows(tmp_path, sums(2), "test")
    settings = [f"model.path={model}", "trainer.save_freq=1", f"data.val_files={held_out}"]
    run(*settings, reward=USES_A_NEIGHBOUR)
    run(*settings, reward=USES_A_NEIGHBOUR)
    assert "This run has finished" in capsys.readouterr().out

    def assert_refused(words, reward=USES_A_NEIGHBOUR):
        with pytest.raises(UserError, match=f"(?s){words}.*trainer.resume_mode=disable"):
            run(*settings, reward=reward)

    assert_refused("the change to the reward file would", reward=USES_A_NEIGHBOUR.replace("% 5", "% 3"))
    neighbour.write_text("SCALE = 20")
    (model / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (tmp_path / "test.parquet").unlink()
    write_rows(tmp_path, sums(3), "test")
    assert_refused("chat template, the reward file, the validation data")
    shutil.rmtree(model)
    save_model(model, make_model(seed=1))
    assert_refused("trained from another model")


def test_a_resume_under_another_reward_starts_best_afresh(run, tmp_path, capsys):
    settings = [f"data.val_files={write_rows(tmp_path, sums(3), 'test')}", "trainer.test_freq=1", "trainer.save_freq=1"]
    folder = run(*settings, reward=NOISE.replace("/ 4", "/ 4 + 100"))
    run(*settings, "trainer.total_training_steps=2", reward=NOISE)
    assert "The content of the reward file" in capsys.readouterr().out
    old, new = (json.loads((at / "best/validation.json").read_text()) for at in (folder / "earlier/1", folder))
    assert old[HELD_OUT] >= 100 and new["step"] == 2 and new[HELD_OUT] <= 1


def test_a_moved_reward_file_and_a_digest_that_the_checkpoint_lacks_are_no_change():
    old = Checkpoint.open(FIXTURE / "lora/global_step_2")
    settings = Settings.model_validate(old.manifest.settings)
    identity = old.manifest.identity.model_copy(update={"inputs": {"the reward file": "abc"}})
    assert not changes_reward_meaning(old, settings, identity)

    recent = Checkpoint(old.path, old.manifest.model_copy(update={"identity": identity}))
    moved = settings.custom_reward_function.model_copy(update={"path": "elsewhere.py"})
    assert not changes_reward_meaning(recent, settings.model_copy(update={"custom_reward_function": moved}), identity)
    assert changes_reward_meaning(recent, settings, identity.model_copy(update={"inputs": {"the reward file": "xyz"}}))


def test_a_reward_model_or_an_adapter_is_known_by_its_weights(tmp_path):
    folders = [save_model(tmp_path / name, make_model(seed=seed)) for name, seed in {"a": 0, "b": 0, "c": 1}.items()]
    first, copy, other = (_of_weight_files(tmp_path / folder) for folder in folders)
    assert first == copy != other
