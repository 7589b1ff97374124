"""Describes a model for `model.implementation=transformers`, from transformers' own classes.

`classes.py` builds such a model, `pieces.py` finds its files' tensors in its parameters, and
`derived.py` and `spec.py` make the `Family` and the `ModelSpec` of a model type that has no file.
"""
