"""Connects a job's ranks, shares data among them, and ends the job if one fails."""
