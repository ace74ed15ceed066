# ReMax: a prompt's greedy answer is its baseline, so few samples will do.
defaults:
  - grpo
  - _self_

actor_rollout_ref:
  actor:
    use_kl_loss: false
  rollout:
    n: 4

algorithm:
  adv_estimator: remax
  use_kl_in_reward: true
  kl_ctrl:
    kl_coef: 0.001

trainer:
  experiment_name: remax
