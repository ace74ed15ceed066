# SmolLM2-135M-Instruct learns to use a calculator, for products that it cannot work out. It runs on two cores.
defaults:
  - ppo_trainer
  - _self_

data:
  train_files: builtin:products/train
  val_files: builtin:products/test
  train_batch_size: 8
  max_prompt_length: 160
  max_response_length: 64

actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
    # SmolLM2's own template ignores tools. This one is ChatML with Hermes-style calls, in few tokens.
    custom_chat_template: |-
      {%- set system = messages[0].content if messages[0].role == 'system' else '' %}
      {%- if system or tools %}
          {{- '<|im_start|>system\n' + system }}
          {%- if tools %}
              {{- '\nTools:' if system else 'Tools:' }}
              {%- for tool in tools %}
                  {%- set function = tool.function %}
                  {{- '\n' + function.name + '(' + (function.parameters or {}).get('properties', {}) | join(', ') + ')' }}
                  {{- ': ' + function.description if function.description else '' }}
              {%- endfor %}
          {%- endif %}
          {{- '<|im_end|>\n' }}
      {%- endif %}
      {%- for message in messages %}
          {%- if not (loop.first and message.role == 'system') %}
              {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
              {%- for call in message.tool_calls or [] %}
                  {{- '\n' if message.content or not loop.first else '' }}
                  {{- '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
                  {{- '</tool_call>' }}
              {%- endfor %}
              {{- '<|im_end|>\n' }}
          {%- endif %}
      {%- endfor %}
      {%- if add_generation_prompt %}
          {{- '<|im_start|>assistant\n' }}
      {%- endif %}
  actor:
    ppo_mini_batch_size: 8
    use_torch_compile: false # compiling would take longer than this run
    optim:
      lr: 2.0e-5
  rollout:
    n: 8
    enforce_eager: true
    multi_turn:
      builtin_tools: [calculator]
      max_assistant_turns: 2

trainer:
  project_name: rlcore
  experiment_name: quickstart_tools
  n_gpus_per_node: 1
  total_training_steps: 12
  test_freq: ${trainer.total_training_steps}
  show_answers: 2
  closing_note: |
    The report shows whole conversations. To give the model tools of your own, see docs/agents.md.
