"""Runs `trainer.main` with response lengths that are drawn from a log-normal distribution. It needs `ignore_eos`.

The median is $MEDIAN_TOKENS. A length comes from its request's seed, so every mode generates the same lengths.
"""

import math
import os
import random
from dataclasses import replace
from importlib import import_module
from typing import Any

from rlcore.types import Request
from trainer.main import main

MEDIAN_VARIABLE = "MEDIAN_TOKENS"


def drawn_length(seed: int, median: int, most: int) -> int:
    return min(max(round(random.Random(f"length {seed}").lognormvariate(math.log(median), 1)), 1), most)


def _request_with_drawn_length(*arguments: Any, **keywords: Any) -> Request:
    request = Request(*arguments, **keywords)
    length = drawn_length(request.seed, int(os.environ[MEDIAN_VARIABLE]), request.sampling.max_tokens)
    return replace(request, sampling=replace(request.sampling, max_tokens=length))


if __name__ == "__main__":
    # The client builds every request. This process exits after the run, so nothing has to be restored.
    client: Any = import_module("trainer.rollout.client")
    client.Request = _request_with_drawn_length
    main()
