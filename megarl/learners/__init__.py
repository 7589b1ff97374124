"""The algorithms, written on `Policy`. Each says where a step's batch comes from and how to learn.

A new algorithm is a `Learner` in a file of its own, a name in `PRESETS` (config/schema.py), and a
line in `make_learner` (run.py). A new loss or advantage alone needs only `algorithms/`.
"""
