"""Tasks: what a run trains on. Each has its rows, its environment, its reward and its limits."""
