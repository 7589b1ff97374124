"""Scores episodes with users' functions, built-in rewards or a reward model."""
