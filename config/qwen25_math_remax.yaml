# Pipelined ReMax with Qwen2.5-1.5B on GSM8K and MATH, with the settings of a PipelineRL run on four H100.
# Three GPUs generate while one trains. examples/qwen25_math_remax.sh starts it.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: [data/gsm8k_boxed/train.parquet, data/math/train.parquet]
  val_files: [data/gsm8k_boxed/test.parquet, data/math500/test.parquet]
  train_batch_size: 16
  max_prompt_length: 1024
  max_response_length: 4096
  filter_overlong_prompts: true
  system_prompt: Reason step by step, and end with the final answer in \boxed{}.

actor_rollout_ref:
  hybrid_engine: false
  model:
    path: Qwen/Qwen2.5-1.5B
  actor:
    ppo_mini_batch_size: ${data.train_batch_size}
    ppo_max_token_len_per_gpu: 8192
    clip_ratio_c: 1.0e+9
    loss_agg_mode: seq-mean-token-sum
    grad_clip: 0.3
    optim:
      lr: 1.0e-6
      weight_decay: 0.01
      lr_scheduler_type: cosine
      lr_warmup_steps: 25
  rollout:
    n: 16
    val_kwargs:
      do_sample: true
      temperature: 1.0
      top_p: 0.95
      top_k: 50

algorithm:
  adv_estimator: remax
  rollout_correction:
    bypass_mode: true  # that run clipped against the sampler's log-probs, with no importance weights

pipeline:
  rollout_gpus: 3
  max_lag: -1
  when_full: drop_oldest

trainer:
  project_name: rlcore
  experiment_name: qwen25_math_remax
  n_gpus_per_node: 4
  total_training_steps: 1500
  save_freq: 100
  max_actor_ckpt_to_keep: 3
  test_freq: 100
