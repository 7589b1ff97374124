# Teaches a 135M model sums through a `verifiers` environment. See docs/agent-programs.md.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: examples/data/seeds_train.jsonl
  val_files: examples/verifiers_env/val.jsonl
  batch_size: 3
rollout:
  agent_command: .venv-verifiers/bin/python examples/verifiers_env/agent.py sums sums
  n: 8
  max_response_length: 24
  val_temperature: 1.0
actor:
  lr: 3.0e-5
trainer:
  steps: 5
  save_every: 0
  output_dir: outputs/verifiers
