# DAPO on Qwen3-0.6B, on one node of 8 GPUs. Not yet run on GPUs.
# Add data.train_files and data.val_files.
model:
  path: Qwen/Qwen3-0.6B
data:
  batch_size: 128
  max_prompt_length: 1024
rollout:
  n: 8
  max_response_length: 8192
actor:
  lr: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
  mini_batch_size: 32
  max_tokens_per_microbatch: 9216
algorithm:
  name: dapo
trainer:
  steps: 300
  output_dir: outputs/dapo_qwen3_0.6b
