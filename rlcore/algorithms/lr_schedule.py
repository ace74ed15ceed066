"""The learning rate schedule. The rate changes once per training step, not once per mini-batch."""

import math

from rlcore.settings.schema.roles import OptimSettings


def warmup_steps(optim: OptimSettings, total_steps: int) -> int:
    if optim.lr_warmup_steps > 0:
        return optim.lr_warmup_steps
    return int(optim.lr_warmup_steps_ratio * total_steps)


def learning_rate(optim: OptimSettings, step: int, total_steps: int) -> float:
    """Returns the learning rate at `step`, which counts from 1. As in verl, warm-up starts at the minimum rate."""
    cosine = optim.lr_scheduler_type == "cosine"
    warmup = warmup_steps(optim, total_steps)
    schedule_step = step if cosine and not optim.zero_indexed_step else step - 1
    progress = (schedule_step - warmup) / max(total_steps - warmup, 1)
    if schedule_step < warmup:
        fraction = schedule_step / warmup
    elif cosine:
        fraction = (1 + math.cos(2 * math.pi * optim.num_cycles * progress)) / 2
    elif optim.lr_scheduler_type == "linear":
        fraction = 1 - progress
    else:
        fraction = 1.0
    min_ratio = optim.min_lr_ratio if cosine else 0.0
    return optim.lr * (min_ratio + (1 - min_ratio) * fraction)
