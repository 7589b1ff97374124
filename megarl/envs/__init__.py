"""Environments answer the model between its turns: tools, functions, classes and agents."""
