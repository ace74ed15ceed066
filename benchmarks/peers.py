"""What a step is compared with: TRL's GRPOTrainer, vLLM's generation, and plain transformers' own rounding."""

import time
from collections.abc import Sequence
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList, TrainerCallback
from transformers.generation import ContinuousBatchingManager

from benchmarks.noise_reward import compute_score
from benchmarks.workloads import Rows, Workload, tokenizer_path


class _StepTimer(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds.append(time.perf_counter() - self._start)


class _SetLengths:
    """Ends each row at its length, and no sooner."""

    def __init__(self, lengths: Sequence[int], stop: int, prompt_width: int, device: torch.device) -> None:
        self._last, self._stop = torch.tensor(lengths, device=device) + prompt_width - 1, stop

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        """From `ids` [rows, tokens] and `scores` [rows, vocabulary] to new scores."""
        scores[:, self._stop] = torch.where(self._last == ids.shape[1], 1e4, -torch.inf)
        return scores


def time_trl(
    workload: Workload,
    model: str,
    rows: Rows,
    device: str,
    dtype: str,
    folder: Path,
    prompts: int,
    settings: dict[str, Any],
) -> list[float]:
    """Returns the seconds of each step on the first `prompts` of its batch. `settings` go to GRPOConfig.

    It patches transformers to fix the response lengths, so call it in a process of its own.
    """
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which slows generation
    config = GRPOConfig(
        output_dir=str(folder),
        use_cpu=device == "cpu",
        model_init_kwargs={"dtype": dtype},
        num_generations=workload.samples,
        num_iterations=workload.passes,
        per_device_train_batch_size=workload.peer_micro_batch,
        gradient_accumulation_steps=prompts * workload.samples // workload.peer_micro_batch,
        max_completion_length=workload.response_tokens,
        beta=workload.kl_coefficient,
        learning_rate=1e-6,
        max_steps=len(rows) // workload.prompts * workload.passes,
        shuffle_dataset=False,
        pad_to_multiple_of=None,  # on an H100 it would pad for cuDNN, which is off
        save_strategy="no",
        logging_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )

    @cache
    def lengths_after(updates: int) -> list[int]:
        return workload.lengths(prompts, updates // workload.passes)

    def noise(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        if [len(ids) for ids in completion_ids] != lengths_after(len(timer.seconds)):  # generate_batch only logs errors
            raise RuntimeError("its responses do not have the set lengths")
        return [compute_score(str(completion)) for completion in completions]

    timer, data = _StepTimer(), Dataset.from_list([{"prompt": row["prompt"]} for row in rows])
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_path(model), padding_side="left")
    trainer = GRPOTrainer(model, noise, args=config, processing_class=tokenizer, train_dataset=data, callbacks=[timer])
    generate, stop = trainer.model.generate, trainer.processing_class.eos_token_id

    def with_set_lengths(input_ids: Tensor, **arguments: Any) -> Any:
        lengths = _SetLengths(lengths_after(len(timer.seconds)), stop, input_ids.shape[1], input_ids.device)
        return generate(input_ids=input_ids, logits_processor=LogitsProcessorList([lengths]), **arguments)

    def add_with_set_length(manager: Any, input_ids: list[int], request_id: str, **arguments: Any) -> Any:
        length = lengths_after(len(timer.seconds))[int(request_id.removeprefix("req_"))]  # each step has a new manager
        return add(manager, input_ids, request_id, **arguments | {"max_new_tokens": length, "eos_token_id": -1})

    trainer.model.generate = with_set_lengths
    add = ContinuousBatchingManager.add_request
    ContinuousBatchingManager.add_request = add_with_set_length
    trainer.train()
    bounds = range(0, len(timer.seconds) + 1, workload.passes)
    return [sum(timer.seconds[start:end]) for start, end in pairwise(bounds)]


def time_vllm(workload: Workload, model: str, rows: Rows, dtype: str) -> float:
    """The seconds to generate one step's responses, after a few that warm it up."""
    from vllm import LLM, SamplingParams

    encode = partial(_prompt_ids, AutoTokenizer.from_pretrained(tokenizer_path(model)))
    engine = LLM(
        model,
        tokenizer=tokenizer_path(model),
        dtype=dtype,
        max_model_len=workload.prompt_tokens + workload.response_tokens,
        max_num_seqs=1024,
    )
    prompts = [{"prompt_token_ids": encode(row)} for row in rows[: workload.prompts] for _ in range(workload.samples)]
    limits = workload.lengths(workload.prompts, step=1)
    sampling = [SamplingParams(max_tokens=n, ignore_eos=True, logprobs=0, detokenize=False) for n in limits]
    engine.generate([{"prompt_token_ids": encode(rows[-1])}] * 8, SamplingParams(max_tokens=8), use_tqdm=False)
    start = time.perf_counter()
    engine.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start


@torch.no_grad()
def transformers_gap(workload: Workload, model: str, rows: Rows, device: str, dtype: str) -> float:
    """The mean distance between a sampled token's probability in generation and in a forward pass."""
    plain = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype)).to(device)
    prompt = torch.tensor(
        [_prompt_ids(AutoTokenizer.from_pretrained(tokenizer_path(model)), rows[0])] * 8, device=device
    )
    count = min(workload.median or workload.response_tokens, 128)
    drawn = {"do_sample": True, "top_k": 0, "min_new_tokens": count, "max_new_tokens": count}
    made = plain.generate(prompt, **drawn, output_logits=True, return_dict_in_generate=True)
    tokens = made.sequences[:, -count:, None]
    both = torch.stack(made.logits, 1), plain(made.sequences[:, :-1], logits_to_keep=count).logits
    sampled, scored = (logits.float().softmax(2).gather(2, tokens) for logits in both)
    return float((sampled - scored).abs().mean())


def _prompt_ids(tokenizer: Any, row: dict[str, Any]) -> list[int]:
    prompt = row["prompt"]
    text = (
        prompt
        if isinstance(prompt, str)
        else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
    )
    return list(tokenizer(text, add_special_tokens=False).input_ids)
