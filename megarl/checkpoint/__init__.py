"""Checkpoints: their format, their life on disk, and what a run puts into them."""
