"""Writes and prints what a run reports: metrics, samples and the HTML report."""
