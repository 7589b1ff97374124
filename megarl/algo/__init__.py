"""Advantages, losses and corrections, as pure functions."""
