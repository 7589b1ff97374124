"""Devices, process groups, the device mesh, load balancing and the watchdog."""
