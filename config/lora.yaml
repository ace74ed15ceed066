# GRPO on LoRA adapters. The reference is the same model with them off.
defaults:
  - grpo
  - _self_

actor_rollout_ref:
  model:
    lora_rank: 32
    lora_alpha: 32
  actor:
    optim:
      lr: 1.0e-5

trainer:
  experiment_name: lora
