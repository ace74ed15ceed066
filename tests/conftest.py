import os
from functools import cache

# Set before anything reads them, and inherited by every process that a test starts.
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("RAY_ADDRESS", None)
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
# Several worker groups share the cores, and the idle ones' threads would spin.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from benchmarks.check_gpu.machine import Requirements, visible_gpus
from tests.support.groups import SharedGroups
from tests.support.modeling.hybrid_models import make_hybrid
from tests.support.modeling.models import make_model, save_model
from tests.support.workers import ReusableGroup, ReusableWorker
from workers.cluster.connection import connect
from workers.cluster.devices import Devices
from workers.cluster.pool import ResourcePool

torch.set_num_threads(1)  # the models are tiny, and workers need the other cores


def pytest_runtest_setup(item):
    for marker in item.iter_markers("gpu"):
        reason = Requirements(**marker.kwargs).skip_reason(visible_gpus())
        if reason:
            pytest.skip(reason)


@pytest.fixture(scope="session")
def cluster():
    with connect():
        yield


@pytest.fixture(scope="session")
def group_of(cluster):
    """`group_of(workers, kind)`: one group of each size for the whole session. A `number` gives another."""

    def start(workers, kind):
        return ReusableGroup(ResourcePool(Devices(kind, 1, workers), 60), ReusableWorker, timeout_seconds=120)

    groups = SharedGroups(start, torch.cuda.device_count())
    yield groups.get
    groups.close()


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    """`model_path(architecture, **config)`: the folder of a tiny model and its tokenizer."""

    @cache
    def model_path(architecture="llama", **config):
        return save_model(tmp_path_factory.mktemp(architecture), make_model(architecture, **config))

    return model_path


@pytest.fixture(scope="session")
def hybrid_path(tmp_path_factory):
    """`hybrid_path(architecture, **config)`: the folder of a tiny hybrid model and its tokenizer."""

    @cache
    def hybrid_path(architecture="qwen3_5_text", **config):
        return save_model(tmp_path_factory.mktemp(architecture), make_hybrid(architecture, **config))

    return hybrid_path
