"""The algorithms, written on `Policy`. Each says where a step's batch comes from and how to learn.

docs/design.md lists what to touch for a new advantage, objective or algorithm.
"""
