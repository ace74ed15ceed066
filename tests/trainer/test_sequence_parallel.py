"""Whole runs whose two workers share each sequence."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.workers import read_lines

STEPS = ["actor.optim.lr=0.003", "trainer.total_training_steps=2", "actor.use_kl_loss=true", "rollout.top_k=20"]


@pytest.mark.slow
def test_a_run_has_the_metrics_and_the_weights_of_size_1(run, capsys):
    folders = [
        run(*STEPS, f"actor.ulysses_sequence_parallel_size={size}", workers=2, name=f"size-{size}") for size in (1, 2)
    ]
    assert capsys.readouterr().out.count("Ulysses") == 1
    want, got = (
        [{name: value for name, value in line.items() if name.startswith("actor/")} for line in lines]
        for lines in (read_lines(folder / "metrics.jsonl") for folder in folders)
    )
    assert want[-1]["actor/grad_norm"] > 0
    torch.testing.assert_close(got, want, atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(*(load_file(f / "final/model.safetensors") for f in folders), atol=5e-5, rtol=0)
