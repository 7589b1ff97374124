"""Translates the keys of verl, so that its command lines run here."""
