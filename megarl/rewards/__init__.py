"""Scoring of episodes: users' functions, the math reward and reward models."""
