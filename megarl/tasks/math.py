"""The released import path of the math reward, which lives in `megarl.rewards.math`."""

from megarl.rewards.math import compute_score

__all__ = ["compute_score"]
