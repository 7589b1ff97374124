"""A run's record: a row for each episode, and all that its updates read. See docs/debugging.md."""
