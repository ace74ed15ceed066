"""Times the steps of TRL's GRPOTrainer, with transformers generation."""

import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks.noise_reward import compute_score
from benchmarks.workloads import Workload


class _StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._start)


def noise(completions: list[Any], **_: Any) -> list[float]:
    return [compute_score(str(completion)) for completion in completions]


def time_trl(
    workload: Workload, model: str, rows: list[dict[str, Any]], device: str, dtype: str, recompute: bool, folder: Path
) -> list[float]:
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which slows generation
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=device == "cpu",
        bf16=dtype == "bfloat16",
        model_init_kwargs={"dtype": dtype},
        gradient_checkpointing=recompute,
        num_generations=workload.samples,
        per_device_train_batch_size=workload.trl_micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.samples // workload.trl_micro_batch,
        max_completion_length=workload.response_tokens,
        generation_kwargs={"min_new_tokens": workload.response_tokens},
        beta=workload.kl_coefficient,
        learning_rate=1e-6,
        max_steps=len(rows) // workload.prompts,
        shuffle_dataset=False,
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    timer, prompts = _StepTimer(), Dataset.from_list([{"prompt": row["prompt"]} for row in rows])
    GRPOTrainer(model, noise, args=config, train_dataset=prompts, callbacks=[timer]).train()
    return timer.seconds
