"""Reinforcement learning for language models: Megatron and vLLM in every torchrun process."""

__version__ = "0.1.0"
