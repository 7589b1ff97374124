"""The Megatron side: the model, packed sequences, log-probs, the optimizer, offload."""
