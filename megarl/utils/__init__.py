"""Holds small helpers that know nothing of RL, such as errors and statistics."""
