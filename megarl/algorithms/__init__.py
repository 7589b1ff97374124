"""Each algorithm is one file, with its presets, its checks, its needs and its training step.

The algorithms are policy_gradient.py, distillation.py, sft.py and dpo.py, and base.py describes
what they have in common. `load_config` imports these files for their presets, so they import
modules that load torch inside their methods. A mistake in a config then shows within a second.
"""

from megarl.algorithms.base import Algorithm, Needs
from megarl.config.algorithms import find_algorithm, register_algorithm

__all__ = ["Algorithm", "Needs", "find_algorithm", "register_algorithm"]
