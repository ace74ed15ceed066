"""`trainer.main` with response lengths that are drawn from a log-normal distribution. It needs `ignore_eos`.

The median is $MEDIAN_TOKENS. A length comes from its request's seed, so every mode generates the same ones.
"""

import math
import os
import random
from dataclasses import replace
from unittest import mock

from rlcore.types import Request, SamplingParams
from trainer.main import main

MEDIAN_VARIABLE = "MEDIAN_TOKENS"


def drawn_length(seed: int, median: int, most: int) -> int:
    return min(max(round(random.Random(f"length {seed}").lognormvariate(math.log(median), 1)), 1), most)


def _request(number: int, prompt_ids: list[int], sampling: SamplingParams, seed: int) -> Request:
    length = drawn_length(seed, int(os.environ[MEDIAN_VARIABLE]), sampling.max_tokens)
    return Request(number, prompt_ids, replace(sampling, max_tokens=length), seed)


if __name__ == "__main__":
    with mock.patch("trainer.rollout.collector.Request", _request):
        main()
