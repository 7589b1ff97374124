"""Holds every patch to torch, Megatron and vLLM, and their settings at import."""
