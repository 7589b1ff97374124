"""Saves a run's state to checkpoints, verifies them, and resumes from them."""
