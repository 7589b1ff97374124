"""Samples episodes: it schedules groups, runs their turns and drives vLLM."""
