"""Trains a model with Megatron: its layers, packed sequences, log-probs and the optimizer."""
