# 2,048 sequences of GSM8K through each back end, on 8 GPUs. Not yet run on GPUs.
#   torchrun --nproc_per_node 8 -m megarl bench rollout --config bench_rollout_qwen2.5_7b \
#     data.train_files=gsm8k/train.jsonl
model:
  path: Qwen/Qwen2.5-7B-Instruct
data:
  batch_size: 128
  max_prompt_length: 1024
rollout:
  n: 16
  max_response_length: 4096
  tensor_parallel: 2
trainer:
  steps: 6
