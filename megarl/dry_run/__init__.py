"""Runs one rank of the real trainer at full size on meta tensors, which have shapes but no values.

That shows the memory that a layout needs, on a machine without GPUs or weights.
"""
