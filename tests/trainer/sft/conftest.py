import pytest

import trainer.run
from tests.support.workers import borrowing
from tests.trainer.sft.launches import conversations, sft_launch, write_jsonl
from trainer.observability.console import Console
from trainer.signals import Signals


@pytest.fixture
def fine_tune(tmp_path, group_of, model_path):
    """Runs SFT on a shared group, and returns the run folder. `fine_tune.calls` has the worker methods it called."""

    def fine_tune(*overrides, rows=None, workers=1, name="run"):
        launch = sft_launch(
            f"model.path={model_path()}",
            f"data.train_files={write_jsonl(tmp_path / 'train.jsonl', rows or conversations(8))}",
            "data.train_batch_size=4",
            "engine.dtype=float32",
            "optim.lr=1e-2",
            "trainer.device=cpu",
            f"trainer.n_gpus_per_node={workers}",
            f"trainer.default_local_dir={tmp_path / name}",
            *overrides,
        )
        signals = Signals()
        with borrowing(group_of(workers, "cpu")) as borrowed:
            trainer.run.run(launch, Console(), signals.handled(), signals)
        fine_tune.calls = borrowed.calls
        return tmp_path / name

    return fine_tune
