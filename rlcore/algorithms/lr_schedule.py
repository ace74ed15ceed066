"""The learning rate of each step. It moves once a step, not once a mini-batch."""

import math

from rlcore.settings.schema.roles import OptimSettings


def warmup_steps(optim: OptimSettings, total_steps: int) -> int:
    if optim.lr_warmup_steps > 0:
        return optim.lr_warmup_steps
    return int(optim.lr_warmup_steps_ratio * total_steps)


def learning_rate(optim: OptimSettings, step: int, total_steps: int) -> float:
    """`step` counts from 1. As in verl, a warm-up's first step is at the schedule's floor."""
    cosine, warmup = optim.lr_scheduler_type == "cosine", warmup_steps(optim, total_steps)
    done = step if cosine and not optim.zero_indexed_step else step - 1
    if done < warmup:
        height = done / warmup
    elif cosine:
        progress = (done - warmup) / max(total_steps - warmup, 1)
        height = (1 + math.cos(2 * math.pi * optim.num_cycles * progress)) / 2
    else:
        height = 1.0
    floor = optim.min_lr_ratio if cosine else 0.0
    return optim.lr * (floor + (1 - floor) * height)
