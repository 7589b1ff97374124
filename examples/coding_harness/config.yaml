# Trains a model as mini-swe-agent on small repairs. See docs/agent-programs.md.
model:
  path: Qwen/Qwen3-0.6B
data:
  train_files: examples/data/repairs.jsonl
  batch_size: 4
rollout:
  agent_command: .venv-mini/bin/python examples/coding_harness/repair.py
  max_turns: 8
  max_response_length: 2048
  max_total_length: 8192
trainer:
  steps: 20
  output_dir: outputs/coding_harness
