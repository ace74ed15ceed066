# GRPO on GSM8K with Qwen3-1.7B, sized for one 80 GB GPU: 35 steps of 1024 prompts x 3 samples.
# examples/qwen3_gsm8k_grpo.sh prepares the data and starts it.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: data/gsm8k/train.parquet
  val_files: data/gsm8k/test.parquet
  train_batch_size: 1024
  max_prompt_length: 512
  max_response_length: 1024
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-1.7B
  actor:
    ppo_mini_batch_size: 80
    use_kl_loss: true
    kl_loss_coef: 0.001
    kl_loss_type: low_var_kl
    optim:
      lr: 1.0e-6
  rollout:
    n: 3

algorithm:
  adv_estimator: grpo

trainer:
  project_name: rlcore
  experiment_name: qwen3_gsm8k_grpo
  total_epochs: 5
  save_freq: 20
  max_actor_ckpt_to_keep: 3
  test_freq: 5
