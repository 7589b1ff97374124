"""Reinforcement learning for language models: Megatron and vLLM in every torchrun process.

The names below are the public API (docs/api.md). Each is imported on first use, since torch takes
seconds to load.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = [
    "Algorithm",
    "Environment",
    "Needs",
    "Policy",
    "Run",
    "Sequence",
    "UserError",
    "load_config",
    "register_algorithm",
    "register_environment",
    "train",
]

_MODULES = {
    "Algorithm": "megarl.algorithms",
    "Environment": "megarl.envs.base",
    "Needs": "megarl.algorithms",
    "Policy": "megarl.policy",
    "Run": "megarl.run",
    "Sequence": "megarl.types",
    "UserError": "megarl.utils.errors",
    "load_config": "megarl.config",
    "register_algorithm": "megarl.algorithms",
    "register_environment": "megarl.envs.registry",
    "train": "megarl.run",
}

if TYPE_CHECKING:
    from megarl.algorithms import Algorithm, Needs, register_algorithm
    from megarl.config import load_config
    from megarl.envs.base import Environment
    from megarl.envs.registry import register_environment
    from megarl.policy import Policy
    from megarl.run import Run, train
    from megarl.types import Sequence
    from megarl.utils.errors import UserError
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'megarl' has no attribute {name!r}")
        from megarl.compat import libraries, noise

        libraries.configure_libraries()
        with noise.quiet():
            globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
