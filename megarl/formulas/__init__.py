"""Implements advantages, losses and importance sampling, as pure functions of tensors."""
