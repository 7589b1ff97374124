"""Data files, and the order in which their rows become prompts."""
