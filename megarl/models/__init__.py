"""Hugging Face models: their architectures, their files, and their mapping to Megatron."""
