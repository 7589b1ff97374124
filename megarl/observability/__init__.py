"""What a run writes and prints: metrics, trackers, the run folder and the report."""
