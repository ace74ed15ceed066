"""Saving and loading on real FSDP2 ranks: what is in memory at once, and who hashes what."""

import shutil
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.multiprocessing.reductions import StorageWeakRef

from rlcore import checkpoint as checkpoint_module
from rlcore.checkpoint import Checkpoint, DamagedCheckpoint, describe_file
from tests.support.checkpoints import FIXTURE, flip_a_byte, save_in_pieces
from tests.support.workers import ReusableWorker, weights
from tests.workers.test_fsdp import load
from workers.fsdp.optimizer import MOMENTS
from workers.fsdp.shard_files import ShardReader
from workers.fsdp.state import TrainedState
from workers.roles.trainer import Trainer

STORED = FIXTURE / "ppo/global_step_2"  # saved by two workers, with a critic
OFFLOAD = ["actor.fsdp_config.param_offload=true", "actor.fsdp_config.optimizer_offload=true"]


def read_with_torch(folder):
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def count_on_device(tensors):
    return sum(tensor._local_tensor.untyped_storage().nbytes() > 0 for tensor in tensors)


def moments_of(worker):
    return [state[name] for state in worker.trainer.trained["actor"].optimizer.adamw.state.values() for name in MOMENTS]


def start_watching_copies(worker):
    """Before each copy, notes the thread, the earlier copies still alive, and the offloaded tensors on the device."""
    real = TrainedState.copy_shard
    copies = []
    worker.models.seen = set()

    def copy_shard(state, name):
        alive = sum(not copy.expired() for copy in copies)
        on_device = count_on_device([*worker.trainer.actor.model.parameters(), *moments_of(worker)])
        worker.models.seen.add((threading.current_thread().name, alive, on_device))
        shard = real(state, name)
        copies.append(StorageWeakRef(shard.untyped_storage()))
        return shard

    worker.models.patch = mock.patch.object(TrainedState, "copy_shard", copy_shard)
    worker.models.patch.start()


def stop_watching_copies(worker):
    worker.models.patch.stop()
    return worker.models.seen


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("shards", [2, 1])
def test_a_save_in_pieces_holds_one_shard_and_writes_the_same_files(group_of, tmp_path, shards):
    group = load(group_of(2), FIXTURE / "model", *OFFLOAD, f"actor.fsdp_config.fsdp_size={shards}")
    group.call(Trainer.load_checkpoint, Checkpoint.open_lazily(STORED), ["actor"])
    assert group.call(Trainer.stage_checkpoint) is True
    staged_files = group.call_aside(Trainer.write_checkpoint, tmp_path / "staged")

    group.call(ReusableWorker.run, save_in_pieces)
    group.call(ReusableWorker.run, start_watching_copies)
    try:
        assert group.call(Trainer.stage_checkpoint) is False
        files = group.call_aside(Trainer.write_checkpoint, tmp_path / "pieces")
    finally:
        seen = group.call(ReusableWorker.run, stop_watching_copies)

    assert seen == [{("device_0", 0, 0)}] * 2
    on_disk = {name: describe_file(tmp_path / "pieces" / name) for name in ("actor/__0_0.distcp", "actor/__1_0.distcp")}
    assert files == staged_files == on_disk
    saved = read_with_torch(tmp_path / "pieces/actor")
    torch.testing.assert_close(saved, read_with_torch(STORED / "actor"), atol=0, rtol=0)


def load_and_watch(worker, checkpoint):
    """Returns the files that this rank hashed, and the most moments of earlier parameters on the device at a read."""
    real_read = ShardReader.read_into
    on_device = []

    def read_into(reader, name, target):
        on_device.append(count_on_device(moments_of(worker)))
        real_read(reader, name, target)

    with (
        mock.patch.object(checkpoint_module, "describe_file", wraps=describe_file) as hashing,
        mock.patch.object(ShardReader, "read_into", read_into),
    ):
        worker.trainer.load_checkpoint(checkpoint, ["actor"])
    assert moments_of(worker)
    hashed = [call.args[0].relative_to(checkpoint.path).as_posix() for call in hashing.call_args_list]
    return sorted(hashed), max(on_device)


@pytest.mark.parametrize(("workers", "files_by_rank"), [(2, [[0], [1]]), (1, [[0, 1]])])
def test_a_load_hashes_each_file_once_and_offloads_the_optimizer_as_it_goes(group_of, workers, files_by_rank):
    group = load(group_of(workers), FIXTURE / "model", *OFFLOAD)
    results = group.call(ReusableWorker.run, load_and_watch, Checkpoint.open_lazily(STORED))
    for (hashed, on_device), numbers in zip(results, files_by_rank, strict=True):
        assert hashed == [f"{role}/__{number}_0.distcp" for role in ("actor", "critic") for number in numbers]
        assert on_device == 0


def try_to_load(worker, checkpoint):
    with pytest.raises(DamagedCheckpoint) as raised:
        worker.trainer.load_checkpoint(checkpoint, ["actor"])
    return str(raised.value)


def test_no_rank_loads_anything_if_one_finds_a_flipped_byte(group_of, tmp_path):
    folder = Path(shutil.copytree(STORED, tmp_path / "copy"))
    flip_a_byte(folder / "actor/__1_0.distcp")
    group = load(group_of(2), FIXTURE / "model")
    before = group.call(ReusableWorker.run, weights)
    errors = group.call(ReusableWorker.run, try_to_load, Checkpoint.open_lazily(folder))
    assert errors == [f"{folder}/actor/__1_0.distcp is damaged: its checksum differs."] * 2
    torch.testing.assert_close(group.call(ReusableWorker.run, weights), before, atol=0, rtol=0)
