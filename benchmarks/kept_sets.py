"""Measures the bytes that a token's kept set takes under top-p, on a model's own answers and in the worst case.

A model with a smaller vocabulary is also measured as if it had the larger one, with each token divided into equally
likely copies. That overstates the size, since a real vocabulary grows by rare tokens.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlcore.batching.kept_sets import KeptSets
from rlcore.types import MOST_KEPT_IDS
from workers.rollout.native.sampling import plain
from workers.rollout.native.sampling.interface import SamplerInputs


def record(logits: Tensor, top_p: float) -> KeptSets:
    """What the sampler records for `logits` [tokens, vocabulary] at temperature 1."""
    ones = torch.ones(len(logits))
    inputs = SamplerInputs(ones.double() / 2, ones, ones * top_p, -ones.int(), ones, ones.bool(), None, truncates=True)
    sampled = plain.sample(logits.clone(), inputs)
    assert sampled.kept_ids is not None
    sets = zip(sampled.kept_ids, sampled.kept_sizes.tolist(), strict=True)
    return KeptSets.from_lists([ids[:size].tolist() for ids, size in sets])


def widened(logits: Tensor, vocabulary: int) -> Tensor:
    """From [tokens, a smaller vocabulary] to [tokens, vocabulary], by dividing each token's probability."""
    owners = torch.arange(vocabulary) % logits.shape[1]
    return (logits - owners.bincount().log())[:, owners]


def describe(name: str, parts: list[KeptSets]) -> None:
    sets = KeptSets.join(parts)
    unrecorded = (sets.sizes == 0).mean()
    print(f"{name}: {sets.nbytes / len(sets):,.0f} bytes a token over {len(sets):,}; {unrecorded:.1%} not recorded")


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="a JSONL file with the field `question`, such as GSM8K's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--answers", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=128, help="the most that an answer may have")
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--vocabulary", type=int, default=152_000)
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    with options.questions.open(encoding="utf-8") as lines:
        chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in islice(lines, options.answers)]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    torch.manual_seed(0)
    sampling = {"do_sample": True, "temperature": 1.0, "top_p": options.top_p, "top_k": 0, "repetition_penalty": 1.0}
    generated = model.generate(
        **prompts, **sampling, max_new_tokens=options.tokens, output_logits=True, return_dict_in_generate=True
    )
    is_end = generated.sequences[:, -len(generated.logits) :] == tokenizer.eos_token_id
    is_sampled = is_end.cumsum(1) - is_end.long() == 0
    steps = [logits[is_sampled[:, step]] for step, logits in enumerate(generated.logits)]

    width = steps[0].shape[1]
    describe(f"Answers, at the model's {width:,} ids", [record(logits, options.top_p) for logits in steps])
    if width < options.vocabulary:
        parts = [record(widened(logits, options.vocabulary), options.top_p) for logits in steps]
        describe(f"Answers, widened to {options.vocabulary:,} ids", parts)
    flat = torch.full((1, options.vocabulary), -30.0)
    flat[:, :MOST_KEPT_IDS] = 0
    describe("The largest set that is recorded", [record(flat, options.top_p)])


if __name__ == "__main__":
    main()
