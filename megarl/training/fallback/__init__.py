"""Trains transformers' own causal model inside Megatron's data parallel and distributed optimizer.

`implementation.py` loads the model and names its tensors, `chunk.py` runs it on a micro-batch,
`probes.py` checks what that assumes of it, and `lora.py` gives it adapters.
"""
