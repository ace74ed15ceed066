# The settings of docs/tutorial.md.
defaults:
  - ppo_trainer # every setting, with its default
  - _self_

data:
  train_files: data/orders/train.parquet
  val_files: data/orders/test.parquet
  train_batch_size: 8 # prompts per step
  max_prompt_length: 128 # tokens
  max_response_length: 16 # tokens

custom_reward_function:
  path: examples/tutorial/reward.py

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  rollout:
    n: 8 # responses per prompt
  actor:
    ppo_mini_batch_size: 8 # prompts per optimizer update
    optim:
      lr: 2.0e-5

trainer:
  device: cpu
  default_local_dir: checkpoints/orders
  total_training_steps: 16
  test_freq: 4 # steps between validations
