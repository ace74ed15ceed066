# SmolVLM-256M-Instruct learns to count the circles in small pictures. It runs on two cores.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: builtin:shapes/train
  val_files: builtin:shapes/test
  train_batch_size: 20
  max_prompt_length: 48
  max_response_length: 3
  # One tile of 256 pixels and 16 tokens. The model's own setting is 17 tiles of 512 pixels, which needs a GPU.
  mm_processor_kwargs:
    do_image_splitting: false
    size: {longest_edge: 256}
    max_image_size: {longest_edge: 256}
    image_seq_len: 16

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolVLM-256M-Instruct
  actor:
    freeze_vision_tower: true # each picture is then encoded once
    ppo_mini_batch_size: 20
    use_torch_compile: false # compiling would take longer than this run
    optim:
      lr: 3.0e-6
  rollout:
    n: 8
    enforce_eager: true

trainer:
  project_name: rlcore
  experiment_name: quickstart_images
  n_gpus_per_node: 1
  total_training_steps: 20
  test_freq: 10
  show_answers: 4
  closing_note: |
    The report shows the pictures beside the answers. To train on images of your own, see docs/images.md.
