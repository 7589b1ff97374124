"""Describes Hugging Face models: their architectures, files, and mapping to Megatron."""
