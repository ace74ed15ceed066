# SmolLM2-135M-Instruct learns to answer as SmolLM2-360M-Instruct does, with no reward. It runs on a CPU.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: builtin:arithmetic/train
  val_files: builtin:arithmetic/test
  train_batch_size: 16
  val_max_samples: 64
  max_prompt_length: 64
  max_response_length: 24

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    ppo_mini_batch_size: 16
    use_torch_compile: false # compiling would take longer than this run
    optim:
      lr: 2.0e-5
  rollout:
    n: 1
    enforce_eager: true
    val_kwargs: # the KL of an on-policy method is that on the student's samples, and not on its greedy answers
      do_sample: true
      temperature: 1.0

distillation:
  enabled: true
  teacher_models:
    teacher_model:
      model_path: HuggingFaceTB/SmolLM2-360M-Instruct
  distillation_loss:
    loss_mode: forward_kl_topk
    use_task_rewards: false

trainer:
  project_name: rlcore
  experiment_name: quickstart_distillation
  n_gpus_per_node: 1
  total_training_steps: 12
  test_freq: 6
