"""Devices, the process world, and who sends what to whom."""
