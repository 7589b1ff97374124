"""Reads data files into rows, and decides in which order the rows are trained.

Start with loading.py. The way of a row is readers.py (a file's records), rows.py (its messages and
label), store.py (on disk, once for a node), tokens.py (its tokens) and stream.py (its position).
"""
