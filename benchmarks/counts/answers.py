"""Real answers for the drafter to replay: read from a file, or sampled from a model."""

import asyncio
import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from benchmarks.counts.replay import Answer
from rlcore.pretrained import open_tokenizer
from rlcore.settings.schema.roles import ModelSettings
from rlcore.settings.schema.rollout import RolloutSettings
from rlcore.types import Completion, Request, SamplingParams
from workers.memory.device import GIB, DeviceMemory
from workers.model.loading import open_model
from workers.rollout.native.build import build_native_engine

SAMPLES = 8
MAX_TOKENS = 256


def read_groups(path: Path, model: str) -> list[list[Answer]]:
    """Each line has a `response`, and the `problem` that it answers. The problems' own text is not used."""
    tokenizer = open_tokenizer(ModelSettings(path=model))
    responses = defaultdict(list)
    for row in _read_rows(path, "response", "problem"):
        responses[str(row["problem"])].append(tokenizer.encode(row["response"], add_special_tokens=False))
    return [
        [Answer([number], [*tokens, tokenizer.eos_token_id]) for tokens in group]
        for number, group in enumerate(responses.values())
    ]


def sample_groups(path: Path, model: str, prompts: int) -> list[list[Answer]]:
    """Answers the `question` of each of the first lines at temperature 1, with the native engine on the CPU."""
    settings = ModelSettings(path=model)
    tokenizer = open_tokenizer(settings)
    sampling = SamplingParams(MAX_TOKENS, stop_ids=frozenset([tokenizer.eos_token_id]))
    requests: list[Request] = []
    for row in islice(_read_rows(path, "question"), prompts):
        messages = [{"role": "user", "content": row["question"]}]
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        prompt_ids = tokenizer.encode(text, add_special_tokens=False)
        numbers = range(len(requests), len(requests) + SAMPLES)
        requests += [Request(number, prompt_ids, sampling, seed=number) for number in numbers]

    longest = max(len(request.prompt_ids) for request in requests) + MAX_TOKENS
    memory = DeviceMemory(torch.device("cpu"), 1)
    rollout = RolloutSettings(dtype="float32")
    engine, _ = build_native_engine(open_model(settings), rollout, longest, memory, ThreadPoolExecutor(1))
    engine.start(2 * GIB)

    async def generate() -> list[Completion]:
        await engine.wake()
        return await asyncio.gather(*map(engine.generate, requests))

    completions = asyncio.run(generate())
    answers = [Answer(r.prompt_ids, c.token_ids) for r, c in zip(requests, completions, strict=True)]
    return [answers[start : start + SAMPLES] for start in range(0, len(answers), SAMPLES)]


def _read_rows(path: Path, text_key: str, *other_keys: str) -> list[dict[str, Any]]:
    keys = (text_key, *other_keys)
    try:
        rows = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
    except (OSError, ValueError) as error:
        raise SystemExit(f"{path} cannot be read as JSON lines: {error}") from error
    if not rows or not all(isinstance(row, dict) and row.keys() >= set(keys) for row in rows):
        raise SystemExit(f"{path} needs one JSON object a line, with the keys {', '.join(keys)}.")
    for number, row in enumerate(rows, 1):
        if not isinstance(row[text_key], str):
            raise SystemExit(f"In row {number} of {path}, {text_key} is not a string.")
    return rows
