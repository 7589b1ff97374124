"""Keeps the released import path `megarl.tasks.math`."""
