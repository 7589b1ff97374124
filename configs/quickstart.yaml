# Teaches a 135M model to answer "What is a + b?" in a few minutes on a CPU.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train_files: builtin:arithmetic-train
  val_files: builtin:arithmetic-val
  batch_size: 4
rollout:
  n: 8
  max_response_length: 24
  val_n: 2
  val_temperature: 1.0
actor:
  lr: 1.0e-5
  lr_schedule: linear
trainer:
  steps: 20
  save_every: 0
  output_dir: outputs/quickstart
