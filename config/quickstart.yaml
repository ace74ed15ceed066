# SmolLM2-135M-Instruct learns sums and differences, in a few minutes on two cores.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: builtin:arithmetic/train
  val_files: builtin:arithmetic/test
  train_batch_size: 8
  max_prompt_length: 64
  max_response_length: 20

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    ppo_mini_batch_size: 8
    use_torch_compile: false # compiling would take longer than this run
    optim:
      lr: 2.0e-5
  rollout:
    n: 8
    enforce_eager: true

trainer:
  project_name: rlcore
  experiment_name: quickstart
  n_gpus_per_node: 1
  total_training_steps: 8
  test_freq: ${trainer.total_training_steps}
  show_answers: 4
  closing_note: |
    Some of the gain comes from shorter answers. Answers are truncated at ${data.max_response_length} tokens, and a truncated one is often wrong.

    For a real run, on a GPU (after `source .venv/bin/activate`):

      python -m data_prep.gsm8k --local_save_dir data/gsm8k
      python -m trainer.main --config-name grpo
