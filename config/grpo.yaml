# GRPO with Qwen2.5-1.5B-Instruct on GSM8K, from `python -m data_prep.gsm8k --local_save_dir data/gsm8k`.
# The other algorithms' recipes start from this one.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: data/gsm8k/train.parquet
  val_files: data/gsm8k/test.parquet
  train_batch_size: 256
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B-Instruct
  actor:
    ppo_mini_batch_size: 64
    use_kl_loss: true
  rollout:
    n: 8

trainer:
  project_name: rlcore
  experiment_name: grpo
  total_epochs: 2
  save_freq: 50
  max_actor_ckpt_to_keep: 3
  test_freq: 10
