# DAPO with partial rollout on GSM8K, small enough for two CPU cores. Not yet run on GPUs.
# Add data.train_files: GSM8K's train.jsonl as published.
model:
  path: ibm-granite/granite-4.0-350m
data:
  batch_size: 4
rollout:
  n: 8
  max_response_length: 256
  partial:
    mode: stop
    oversample: 1.25
actor:
  lr: 2.0e-6
  mini_batch_size: 2
algorithm:
  name: dapo
trainer:
  steps: 10
  save_every: 2
  output_dir: outputs/dapo_granite_350m_gsm8k
