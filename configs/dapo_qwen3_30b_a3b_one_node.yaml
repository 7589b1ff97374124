# DAPO on Qwen3-30B-A3B, on one node of 8 GPUs with 80 GiB. Not yet run on GPUs.
# The optimizer's state stays on the host, of whose memory the job pins about 420 GiB.
# Add data.train_files and data.val_files.
model:
  path: Qwen/Qwen3-30B-A3B
data:
  batch_size: 128
  max_prompt_length: 1024
rollout:
  n: 16
  max_response_length: 16384
  tensor_parallel: 4
  partial:
    mode: stop
    oversample: auto
actor:
  context_parallel: 4
  expert_parallel: 8
  optimizer_offload: true
  lr: 1.0e-6
  warmup_steps: 10
  weight_decay: 0.1
  mini_batch_size: 32
  max_tokens_per_microbatch: 5120
algorithm:
  name: dapo
trainer:
  steps: 300
  output_dir: outputs/dapo_qwen3_30b_a3b_one_node
