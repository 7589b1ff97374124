"""This package opens what earlier releases have stored. Nothing else knows their formats."""
