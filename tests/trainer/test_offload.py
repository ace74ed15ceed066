"""Offload changes where tensors wait, and nothing else."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

import workers.roles.planned_device
from rlcore.errors import UserError
from tests.support.engines import EXTERNAL, SIZES, on
from tests.support.workers import ReusableWorker, read_lines
from workers.fsdp import optimizer
from workers.memory.planning.planner import plan_memory
from workers.roles.generator import Generator
from workers.roles.worker import Worker

OFFLOAD = [
    f"{section}.{part}_offload=true"
    for section in ("actor.fsdp_config", "ref.fsdp_config", "critic.fsdp")
    for part in ("param", "optimizer")
]
STEPS = [
    "actor.use_kl_loss=true",
    "actor.optim.lr=0.003",
    "actor.ppo_mini_batch_size=2",
    "trainer.total_training_steps=2",
]
USUAL_PIECE_BYTES = optimizer.PIECE_BYTES
ON_GPU = pytest.param(1, "cuda", marks=pytest.mark.gpu)


def held(worker):
    """What has memory on the device."""
    groups = {f"{role} weights": list(model.model.parameters()) for role, model in worker.models.sharded.items()}
    for role, trained in worker.trainer.trained.items():
        groups[f"{role} optimizer"] = [state["exp_avg"] for state in trained.optimizer.adamw.state.values()]
    return {
        name for name, tensors in groups.items() if any(t._local_tensor.untyped_storage().nbytes() for t in tensors)
    }


def stream_the_optimizer(_, on):
    """A CPU has no limit that would call for it."""

    def plan_with_streaming(needs):
        plan = plan_memory(needs)
        return dataclasses.replace(plan, layout=dataclasses.replace(plan.layout, streamed=frozenset(["actor"])))

    workers.roles.planned_device.plan_memory = plan_with_streaming if on else plan_memory
    optimizer.PIECE_BYTES = 10_000 if on else USUAL_PIECE_BYTES


@pytest.mark.parametrize(("workers", "kind"), [(2, "cpu"), ON_GPU])
@pytest.mark.parametrize("case", ["ppo", "lora"])
def test_an_offloaded_run_ends_with_the_same_weights(run, group_of, model_path, workers, kind, case):
    own = [f"critic.model.path={model_path()}"] if case == "ppo" else ["model.lora_rank=2"]
    plain = run(*STEPS, *own, workers=workers, kind=kind, name="plain")
    group_of(workers, kind).call(ReusableWorker.run, stream_the_optimizer, True)
    try:
        offloaded = run(*STEPS, *own, *OFFLOAD, workers=workers, kind=kind)
    finally:
        group_of(workers, kind).call(ReusableWorker.run, stream_the_optimizer, False)
    assert group_of(workers, kind).call(ReusableWorker.run, held) == [set()] * workers
    tolerance = {"atol": 0 if kind == "cpu" else 1e-3, "rtol": 0}
    torch.testing.assert_close(*(load_file(f / "final/model.safetensors") for f in (plain, offloaded)), **tolerance)


def watch(worker):
    """Notes what is on the device whenever the engine takes memory, and whenever a model has its turn."""
    worker.models.seen = []

    def noting(owner, name, label):
        real = getattr(owner, name)
        setattr(owner, name, lambda *a, **k: (worker.models.seen.append((label, held(worker))), real(*a, **k))[1])

    for name in ("load_weights", "wake", "sleep"):
        noting(worker.generator.engine, name, name)
    noting(worker.models.sharded["reference"], "score", "reference")
    noting(worker.trainer.actor, "forward_backward", "actor")


def test_the_trainer_leaves_before_the_weights_move_and_the_cache_comes_last(run, group_of, monkeypatch, capsys):
    group, call = group_of(1), group_of(1).call

    def watching(method, *arguments):
        if method is Worker.describe:
            call(ReusableWorker.run, watch)
        return call(method, *arguments)

    monkeypatch.setattr(group, "call", watching)
    folder = run(*STEPS, *OFFLOAD)
    (seen,) = call(ReusableWorker.run, lambda worker: worker.models.seen)
    wake = [("load_weights", set()), ("wake", set())]
    update = [
        ("reference", {"reference weights"}),
        ("actor", {"actor weights"}),
        ("actor", {"actor weights", "actor optimizer"}),
    ]
    assert seen == wake + 2 * [("sleep", set()), *update, *wake]
    assert "Memory      offloaded between turns: the actor's weights (0.0 GiB, as set)" in capsys.readouterr().out
    peaks = {
        name.split("/")[-1]: value for name, value in read_lines(folder / "metrics.jsonl")[-1].items() if "peak" in name
    }
    assert set(peaks) == {"gen", "old_log_prob", "ref", "update_actor", "update_weights"} and min(peaks.values()) > 0.1


def test_a_kept_cache_changes_no_sample(run, group_of):
    folders = [run(*STEPS, f"rollout.free_cache_engine={free}", name=free) for free in ("true", "false")]
    assert len({(folder / "rollouts/2.jsonl").read_text() for folder in folders}) == 1
    group_of(1).call(Generator.sleep)
    assert (
        group_of(1).call(ReusableWorker.run, lambda worker: len(worker.generator.engine.core.runner._caches[0].keys))[0]
        > 0
    )


def test_a_share_too_small_for_one_sequence_is_refused(run):
    with pytest.raises(UserError, match="gpu_memory_utilization"):
        run("rollout.gpu_memory_utilization=1e-9")


@pytest.mark.gpu
@pytest.mark.parametrize("engine", [pytest.param(("native", 1), id="native"), *map(on, EXTERNAL)])
def test_memory_is_flat_over_steps_and_sleep_frees_it_despite_expandable_segments(
    launcher, model_path, tmp_path, engine
):
    launcher.environment["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    settings = [
        f"model.path={model_path('qwen3', **SIZES)}",
        f"rollout.name={engine[0]}",
        "trainer.total_training_steps=6",
    ]
    output = launcher.run(
        *settings, *OFFLOAD, "trainer.device=cuda", "trainer.n_gpus_per_node=1", "data.max_response_length=400"
    )
    assert ("expandable_segments is turned off" in output) == (engine[0] != "native")
    lines = read_lines(tmp_path / "run/metrics.jsonl")[1:]
    syncs = [line["perf/peak_memory_gb/update_weights"] for line in lines]
    assert max(syncs) - min(syncs) < 0.1 and lines[-1]["perf/peak_memory_gb/gen"] > max(syncs) + 0.2
