"""Hugging Face models: their shapes, their files, and their names in Megatron."""
