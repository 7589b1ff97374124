"""Checks of a job, before it waits in a queue."""
