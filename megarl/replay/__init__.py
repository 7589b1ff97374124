"""Computes a recorded step again, on any ranks, and splits its gradient by group and task."""
