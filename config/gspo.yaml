# GSPO: one ratio for a whole response, which stays near 1, hence the narrow clip.
defaults:
  - grpo
  - _self_

actor_rollout_ref:
  actor:
    use_kl_loss: false
    loss_agg_mode: seq-mean-token-mean
    clip_ratio_low: 0.0003
    clip_ratio_high: 0.0004
    policy_loss:
      loss_mode: gspo

trainer:
  experiment_name: gspo
