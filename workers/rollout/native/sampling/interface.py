"""What a sampler takes and gives. No sampler waits for the GPU, so a CUDA graph can hold it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class SamplerInputs:
    """Each row's `SamplingParams` and random number, on the device. All but `seen` are [rows]."""

    uniform: Tensor  # float64, from 0 up to 1. The token is the one at which the cumulative probability passes it
    temperature: Tensor  # float32, 0 for greedy
    top_p: Tensor  # float32
    top_k: Tensor  # int32, below 1 to keep every token
    penalty: Tensor  # float32
    replays: Tensor  # bool
    seen: Tensor | None  # [rows, n], each row's tokens so far, padded with any of them. None if no row has a penalty
    truncates: bool  # false only if no row has a top-k or a top-p


@dataclass(frozen=True)
class Sampled:
    tokens: Tensor  # [rows], int64
    logprobs: Tensor  # [rows], as `Completion` describes them
    kept_sizes: Tensor  # [rows], int32. It is 0 if a row records no kept set, or if the set is too large
    kept_ids: Tensor | None  # [rows, MOST_KEPT_IDS], int32, valid up to a row's size. None unless `truncates`


# Takes the logits [rows, vocabulary] in float32, which it may overwrite.
Sampler = Callable[[Tensor, SamplerInputs], Sampled]


def sampler_for(device: torch.device) -> Sampler:
    if device.type == "cuda":
        from workers.rollout.native.sampling.kernels import sample  # only CUDA builds of torch have Triton
    else:
        from workers.rollout.native.sampling.plain import sample
    return sample
