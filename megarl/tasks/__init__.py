"""Holds `megarl.rewards.math`, a released import path."""
