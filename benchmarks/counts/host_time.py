"""Prints the host's milliseconds in a decode step, with the model and the sampler taken out.

It is a script of its own, so that it can measure another checkout: the one that PYTHONPATH names.
"""

import asyncio
import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from rlcore.settings.schema.rollout import RolloutSettings
from rlcore.types import Request, SamplingParams
from workers.memory.device import GIB, DeviceMemory
from workers.rollout.native import build

ROWS = 1024
CONTEXT = 1024
_STEPS = 512  # enough for the work that a sequence needs only now and then


def host_milliseconds() -> float:
    torch.set_num_threads(1)
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=1, vocab_size=8, **sizes))
    model.name_or_path = "random"
    settings = RolloutSettings(dtype="float32", max_num_seqs=ROWS, max_num_batched_tokens=ROWS * CONTEXT)
    memory = DeviceMemory(torch.device("cpu"), 1)
    thread = ThreadPoolExecutor(1)
    with mock.patch.dict(build.PAGE_SIZE, cpu=build.PAGE_SIZE["cuda"]), _without_sampler():
        engine, _ = build.build_native_engine(model.eval(), settings, 2 * CONTEXT, memory, thread)
        engine.start(GIB)

        def time_steps() -> float:
            engine.core.step()  # It admits every request.
            start = time.thread_time()
            for _ in range(_STEPS):
                engine.core.step()
            return 1000 * (time.thread_time() - start) / _STEPS

        async def measure() -> float:
            await engine.wake()
            await engine.pause()
            sampling = SamplingParams(CONTEXT, stop_ids=frozenset([2]))
            requests = [Request(row, [row] * CONTEXT, sampling, row) for row in range(ROWS)]
            waiting = [asyncio.ensure_future(engine.generate(request)) for request in requests]
            await asyncio.sleep(0)
            await engine.abort(-1)  # It hands the requests over.
            milliseconds = thread.submit(time_steps).result()
            assert engine.core.scheduler.running == len(waiting)
            return milliseconds

        with mock.patch("workers.rollout.native.runners.run_body", _no_model):
            return asyncio.run(measure())


def _no_model(_: Any, token_ids: torch.Tensor, *__: Any, **___: Any) -> tuple[torch.Tensor, None]:
    return torch.zeros(len(token_ids), 4), None


def _without_sampler() -> Any:
    def sample(logits: torch.Tensor, _: Any = None) -> Any:
        ones = torch.ones(len(logits), dtype=torch.int64)
        return SimpleNamespace(tokens=ones, logprobs=torch.zeros(len(logits)), kept_sizes=ones, kept_ids=None)

    if importlib.util.find_spec("workers.rollout.native.sampler"):  # a checkout from before the host ran ahead
        target = "workers.rollout.native.sampler.Sampler.__call__"
        return mock.patch(target, lambda _, logits: (sample(logits).tokens, torch.zeros(len(logits))))
    return mock.patch("workers.rollout.native.sampling.plain.sample", sample)


if __name__ == "__main__":
    print(host_milliseconds())
