# Mixes sums, code that is graded by its unit tests, and a game of two turns, on a 135M model.
# Its code and rows lie in examples/, so start it from the root of the checkout.
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  batch_size: 8
rollout:
  n: 8
  partial: {mode: stop}
actor:
  lr: 1.0e-5
  lr_schedule: linear
trainer:
  steps: 20
  eval_every: 10
  output_dir: outputs/three_tasks
tasks:
  sums:
    weight: 3
    data: {train_files: "builtin:arithmetic-train", val_files: "builtin:arithmetic-val"}
    rollout: {max_response_length: 24}
  code:
    weight: 1
    data:
      train_files: examples/data/functions_train.jsonl
      val_files: examples/data/functions_val.jsonl
    rollout: {max_response_length: 64}
    reward: {function: "examples/unit_tests.py:score"}
  running_sum:
    weight: 4
    data:
      train_files: examples/data/seeds_train.jsonl
      val_files: examples/data/seeds_val.jsonl
      system_prompt: Be brief.
    rollout:
      environment: examples/running_sum.py:RunningSum
      max_response_length: 32
      max_total_length: 128
