# RLOO: a sample's baseline is the mean of the others in its group.
defaults:
  - grpo
  - _self_

actor_rollout_ref:
  actor:
    use_kl_loss: false

algorithm:
  adv_estimator: rloo
  use_kl_in_reward: true
  kl_ctrl:
    kl_coef: 0.001

trainer:
  experiment_name: rloo
