# What `trainer.train` starts from unless it is given a recipe: GRPO at a size that suits one GPU and a small data set.
defaults:
  - ppo_trainer
  - _self_

data:
  train_batch_size: 8

actor_rollout_ref:
  rollout:
    n: 8

trainer:
  test_freq: 50
