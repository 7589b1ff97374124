"""This package turns messages into token ids and back, through the model's chat template.

`messages.normalised` brings messages into one form. `fitting` rewrites what the template cannot
show, and `losses` proves that nothing is missing from the result. `chat.Renderer` joins them.
"""
