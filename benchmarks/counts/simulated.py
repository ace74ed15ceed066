"""Counts the host's waits and the kernels that it launches, with the real engine on the simulated GPU."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from rlcore.types import Request, SamplingParams
from tests.support.simulated_gpu.step import Case, simulated_worker
from workers.roles.worker import inference_worker
from workers.rollout.native.scheduling.sequence import Sequence


@dataclass(frozen=True)
class Launches:
    """The last three are the most in any one step."""

    steps: int
    steps_with_prefill: int
    synchronisations: int  # waits that leave the GPU with nothing queued
    copy_kernels: int
    operations_beside_the_graph: int  # in a step that starts no sequence


def count_launches(model_path: str) -> Launches:
    """Runs in the simulator. Sequences start and end all along, with every sampling option and no drafts."""
    overrides = [f"model.path={model_path}", "rollout.max_num_seqs=64", "rollout.speculative_drafts=false"]
    with simulated_worker(Case(overrides, gpus=1, gib=24), inference_worker) as (worker, gpu, _):
        asyncio.run(worker.generator.start_generating(0))
        core = worker.generator.engine.core
        steps: list[tuple[bool, int, Counter[str]]] = []
        for _ in range(2):  # The first rollout captures the graphs, which does wait for the GPU.
            core.scheduler.drop_prefixes()
            unfinished = 96
            for number in range(unfinished):
                sampling = SamplingParams(3 + number % 4 * 4, top_p=0.9, repetition_penalty=1.1, replay=True)
                core.add(Sequence(Request(number, [3 + number // 4] * 60, sampling, number)))
            steps.clear()
            while unfinished:
                operations = gpu.operations.copy()
                waits, prefilled = gpu.synchronisations, core.prefilled_tokens
                unfinished -= len(core.step())
                launched = gpu.operations - operations
                if launched.pop("graph replay", 0):
                    steps.append((core.prefilled_tokens > prefilled, gpu.synchronisations - waits, launched))
    return Launches(
        steps=len(steps),
        steps_with_prefill=sum(prefills for prefills, _, _ in steps),
        synchronisations=max(waits for _, waits, _ in steps),
        copy_kernels=max(launched["triton._copy"] for _, _, launched in steps),
        operations_beside_the_graph=max(launched.total() for prefills, _, launched in steps if not prefills),
    )
