"""Rewards and built-in tasks."""
