# Dr. GRPO: no division by the group's spread or by a response's own length, and no KL term.
defaults:
  - grpo
  - _self_

actor_rollout_ref:
  actor:
    use_kl_loss: false
    loss_agg_mode: seq-mean-token-sum-norm

algorithm:
  norm_adv_by_std_in_grpo: false

trainer:
  experiment_name: dr_grpo
