"""`megarl selftest` checks an installation on its own devices, without a network or data."""
