"""Migrates checkpoints and run folders of earlier releases. No other code knows their formats."""
