"""Shortens start-up by skipping work in torch, Megatron and vLLM that megarl does not need."""

import inspect
import sys
from typing import Any

# Optional packages that take half a second each to import, and the modules that can do without.
UNUSED_IMPORTS = {
    "wandb": ("megatron.core.inference.contexts.dynamic_context", "megatron.core.timers"),
    "scipy.signal": ("vllm.multimodal.audio",),
    # transformers would send Qwen3.5 to its Triton kernels, also as a reference on the CPU.
    "fla": ("transformers.integrations.hub_kernels",),
}


class _UnusedImports:
    """This import hook hides a slow optional package from the modules that can do without it."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        frame = inspect.currentframe() if name in UNUSED_IMPORTS else None
        while frame and (frame := frame.f_back):
            importer = frame.f_globals.get("__name__", "")
            if importer in UNUSED_IMPORTS[name]:
                raise ModuleNotFoundError(f"megarl does not import {name} for {importer}")
            if "importlib" not in importer:
                return


def skip_unused_imports() -> None:
    """Keep Megatron, vLLM and transformers from importing optional packages that they need not.

    Call it before importing any of them. It may be called again.
    """
    if _UnusedImports not in sys.meta_path:
        sys.meta_path.insert(0, _UnusedImports)


def caller(stacklevel: int) -> str:
    """Return a caller's file and line, in the form of `torch._library.utils.get_source`."""
    frame = sys._getframe(stacklevel)
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def register_operators_quickly() -> None:
    """Replace torch's slow look-up of the source line at which an operator is registered.

    torch's own looks through all modules for each operator.
    """
    from torch._library import utils

    utils.get_source = caller
