"""A checkpoint from someone else runs no code and reaches no file outside itself. Its checksums prove nothing."""

import io
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

from rlcore.checkpoint import MANIFEST, Checkpoint, Manifest, describe_file
from rlcore.errors import UserError
from tests.support.checkpoints import FIXTURE
from trainer.export import export_checkpoint
from workers.fsdp.state import read_weights


class CreatesFile:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def copy_of(case, tmp_path):
    return Path(shutil.copytree(FIXTURE / case / "global_step_2", tmp_path / "global_step_2"))


def sign(folder, *further_names):
    """Makes the manifest fit the files as they are now."""
    manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
    files = {name: describe_file(folder / name) for name in (*manifest.files, *further_names)}
    (folder / MANIFEST).write_text(manifest.model_copy(update={"files": files}).to_json())


def export(folder):
    sign(folder)
    export_checkpoint(Checkpoint.open(folder), folder.parent / "out", base_model=str(FIXTURE / "model"))


def update_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def point_shards_at(folder, **location):
    index = pickle.loads((folder / "actor/.metadata").read_bytes())
    for stored in index.storage_data.values():
        vars(stored).update(location)
    (folder / "actor/.metadata").write_bytes(pickle.dumps(index))


def test_a_pickle_in_the_metadata_is_not_run(tmp_path):
    folder = copy_of("ppo", tmp_path)
    index = pickle.loads((folder / "actor/.metadata").read_bytes())
    index.planner_data = CreatesFile(tmp_path / "ran")
    (folder / "actor/.metadata").write_bytes(pickle.dumps(index))
    with pytest.raises(UserError, match=r"asks for _?io\.open, which no checkpoint needs"):
        export(folder)
    assert not (tmp_path / "ran").exists()


def test_a_pickle_in_a_shard_is_not_run(tmp_path):
    folder = copy_of("ppo", tmp_path)
    shard = io.BytesIO()
    torch.save(CreatesFile(tmp_path / "ran"), shard)
    (folder / "actor/__0_0.distcp").write_bytes(shard.getvalue())
    point_shards_at(folder, relative_path="__0_0.distcp", offset=0, length=len(shard.getvalue()))
    with pytest.raises(UserError, match="something other than a tensor"):
        export(folder)
    assert not (tmp_path / "ran").exists()


def test_the_metadata_cannot_name_a_file_outside_its_folder(tmp_path):
    folder = copy_of("ppo", tmp_path)
    point_shards_at(folder, relative_path="../critic/__0_0.distcp")
    with pytest.raises(UserError, match="not a shard file in its folder"):
        export(folder)


@pytest.mark.parametrize("name", ["../private.txt", "{}/private.txt"])
def test_the_manifest_cannot_name_a_file_outside_the_checkpoint(tmp_path, name):
    folder = copy_of("ppo", tmp_path)
    (tmp_path / "private.txt").write_text("private")
    sign(folder, name.format(tmp_path))
    with pytest.raises(UserError, match="outside the checkpoint"):
        Checkpoint.open(folder)


def test_a_device_in_the_place_of_a_file_is_not_read(tmp_path):
    folder = copy_of("ppo", tmp_path)
    (folder / "model/device").symlink_to(os.devnull)
    sign(folder, "model/device")
    with pytest.raises(UserError, match="not a regular file"):
        Checkpoint.open(folder)


def test_an_export_does_not_take_in_a_file_that_the_checkpoint_links_to(tmp_path):
    folder = copy_of("ppo", tmp_path)
    (tmp_path / "private.txt").write_text("private")
    (folder / "model/notes.txt").symlink_to(tmp_path / "private.txt")
    export(folder)
    assert (tmp_path / "out/tokenizer.json").exists() and not (tmp_path / "out/notes.txt").exists()


def test_an_adapters_config_cannot_import_a_module(tmp_path, monkeypatch):
    folder = copy_of("lora", tmp_path)
    (folder / "in_the_checkpoint.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)  # as `python -m` does with the folder that it is run in
    module = "global_step_2.in_the_checkpoint"
    update_json(folder / "model/lora/adapter_config.json", megatron_config={"a": 1}, megatron_core=module)
    with pytest.raises(UserError, match="more than plain LoRA"):
        export(folder)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_cannot_trust_its_own_code(tmp_path):
    folder = copy_of("ppo", tmp_path)
    (folder / "model/code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}
    update_json(folder / "model/config.json", auto_map=classes, trust_remote_code=True)
    settings = json.loads((folder / MANIFEST).read_text())["settings"]
    settings["actor_rollout_ref"]["model"]["trust_remote_code"] = True
    update_json(folder / MANIFEST, settings=settings)
    export(folder)
    assert not (tmp_path / "ran").exists()


def test_metadata_from_other_versions_of_python_opens(tmp_path):
    folder = copy_of("ppo", tmp_path) / "actor"
    expected = read_weights(folder)
    index = pickle.loads((folder / ".metadata").read_bytes())
    memory_format = torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING

    class EarlyPython311(pickle.Pickler):
        def reducer_override(self, value):
            return (getattr, (memory_format, value.name)) if isinstance(value, memory_format) else NotImplemented

    stream = io.BytesIO()
    EarlyPython311(stream, protocol=3).dump(index)  # this protocol has names as plain lines, which can be replaced
    as_in_python_313 = stream.getvalue().replace(b"cpathlib\n", b"cpathlib._local\n")
    assert b"getattr" in as_in_python_313 and b"pathlib._local" in as_in_python_313
    (folder / ".metadata").write_bytes(as_in_python_313)
    torch.testing.assert_close(read_weights(folder), expected, atol=0, rtol=0)
