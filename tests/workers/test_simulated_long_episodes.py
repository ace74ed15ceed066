"""Long episodes on the simulated GPU: their many copies of shared keys stay within the memory plan."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch

from rlcore.algorithms.objective import ActorObjective
from rlcore.algorithms.policy_losses import POLICY_LOSSES
from rlcore.batching.batch import Batch
from rlcore.types import Request, SamplingParams
from tests.support.modeling.shapes import save_zeros
from tests.support.simulated_gpu.process import simulator, unavailable_because
from tests.support.simulated_gpu.step import Case, prepared, simulated_worker

pytestmark = pytest.mark.skipif(bool(unavailable_because()), reason=str(unavailable_because()))

HISTORY, TURNS = 2000, 200


def generate_and_train_on_a_long_history(case):
    """Many short turns share one history, first in a single prefill pass, and then as the rows of one episode."""
    rng = random.Random(0)
    history = rng.choices(range(3, 30000), k=HISTORY)
    prompts = [[*history, 3 + turn, 5] for turn in range(TURNS)]

    async def generate(worker):
        requests = [Request(number, prompt, SamplingParams(2), number) for number, prompt in enumerate(prompts)]
        return [completion async for some in worker.generator.generate(requests) for completion in some]

    with simulated_worker(case) as (worker, gpu, settings):
        asyncio.run(worker.generator.start_generating(0))
        assert len(asyncio.run(generate(worker))) == TURNS
        asyncio.run(worker.generator.sleep())
        objective = ActorObjective(settings.actor_rollout_ref.actor, POLICY_LOSSES["vanilla"], 1)
        batch = Batch.from_rows(prompts, [[6, 7]] * TURNS, [0] * TURNS)
        worker.trainer.backward(prepared(replace(batch, starts_episode=torch.arange(TURNS) == 0), objective), objective)
        worker.trainer.step(1e-6)
        metrics = asyncio.run(worker.generator.start_generating(1)).metrics
        return metrics, worker.generator.engine.core.prefilled_tokens, gpu.out_of_memory_errors, dict(gpu.operations)


@pytest.mark.slow
def test_a_long_shared_prefix_stays_within_the_plan(tmp_path):
    path = save_zeros(tmp_path / "model", "qwen3-1.7b", num_hidden_layers=1)
    overrides = [f"model.path={path}", "data.max_prompt_length=1024", "data.max_response_length=2048", "rollout.n=2"]
    with simulator() as simulate:
        metrics, prefilled, errors, operations = simulate(generate_and_train_on_a_long_history, Case(overrides, 1, 12))
    assert (prefilled, errors) == (HISTORY + TURNS, 0)
    peaks = {name: value for name, value in metrics.items() if name.startswith("perf/peak_memory_gb/")}
    assert {"perf/peak_memory_gb/gen", "perf/peak_memory_gb/update_actor"} <= set(peaks)
    for name, measured in peaks.items():
        assert measured <= metrics[name.replace("peak_", "planned_")], name
    for operation in ("_flash_attention_backward", "triton._attend", "graph replay"):
        assert any(operation in name for name in operations), operation
