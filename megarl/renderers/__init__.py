"""Turns messages into token ids and back, through the model's chat template.

`messages.normalised` brings messages into one form. `fitting` rewrites what the template cannot
show, and `completeness` proves that nothing is missing. `chat.Renderer` joins them.
"""
