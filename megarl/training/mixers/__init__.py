"""Holds the modules that take the place of Megatron's `SelfAttention` in a decoder layer.

Each is named by the description of a mixer (models/mixers.py), which a family gives to its layers.
"""
