# DAPO: a higher upper clip, no KL term, tied groups replaced, and a penalty near the length limit.
defaults:
  - grpo
  - _self_

data:
  gen_batch_size: 512

actor_rollout_ref:
  actor:
    use_kl_loss: false
    clip_ratio_low: 0.2
    clip_ratio_high: 0.28
    clip_ratio_c: 10.0

algorithm:
  filter_groups:
    enable: true
    metric: acc
    max_num_gen_batches: 10

reward:
  overlong_buffer:
    enable: true
    len: 200

trainer:
  experiment_name: dapo
