"""Adapters to other software: verl's keys, and every patch to torch, Megatron or vLLM."""
