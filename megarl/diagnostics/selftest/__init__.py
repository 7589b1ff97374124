"""`megarl selftest`: proves an installation on its own devices, without a network or data."""
