# PPO: a critic, which starts as a copy of the actor, gives each token its own advantage.
defaults:
  - grpo
  - _self_

actor_rollout_ref:
  actor:
    use_kl_loss: false
  rollout:
    n: 1

critic:
  model:
    path: ${actor_rollout_ref.model.path}

algorithm:
  adv_estimator: gae
  use_kl_in_reward: true
  kl_ctrl:
    kl_coef: 0.001

trainer:
  experiment_name: ppo
  total_epochs: 8
  save_freq: 20
  max_actor_ckpt_to_keep: 3
  critic_warmup: 5
