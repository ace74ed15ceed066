# R1-style training of Qwen2.5-1.5B on MATH, with simpleR1's settings. examples/qwen25_math_r1.sh starts it.
# Three differ. Its learning rate of 5e-6 was tuned on bfloat16 weights, where most of a step rounds away,
# it had one prompt an update, and it trained as if it had sampled without top-p, top-k and the penalty.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: data/math/train.parquet
  val_files: data/math500/test.parquet
  train_max_samples: 2000
  train_batch_size: 8
  max_prompt_length: 1024
  max_response_length: 2048
  filter_overlong_prompts: true
  system_prompt: >-
    Work the problem out between <think> and </think>. Then give the final answer alone between
    <answer> and </answer>, and write nothing outside those two blocks.

actor_rollout_ref:
  model:
    path: Qwen/Qwen2.5-1.5B
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    ppo_epochs: 3
    clip_ratio_low: 0.2
    clip_ratio_high: 0.3
    clip_ratio_c: 1.0e+9
    use_kl_loss: true
    kl_loss_coef: 1.0e-5
    optim:
      lr: 1.0e-6
      weight_decay: 0.0
  rollout:
    n: 14
    top_p: 0.95
    top_k: 50
    repetition_penalty: 1.02
    val_kwargs:
      do_sample: true
      temperature: 0.7
      max_tokens: 4096

algorithm:
  norm_adv_by_std_in_grpo: false
  cut_off:
    mask: true
    zero_reward: true
  redraw:
    attempts: 3

reward:
  weights:
    accuracy: 8
    format: 1
    tag: 1

trainer:
  project_name: rlcore
  experiment_name: qwen25_math_r1
  total_epochs: 1
  save_freq: 50
  max_actor_ckpt_to_keep: 3
  test_freq: 25
