"""Offers FlashAttention 4's two entry points in the form that torch 2.13 expects.

torch unpacks an output and a log-sum-exp from the forward kernel, but flash-attn-4 4.0.0b43
returns three more values. torch imports this module by name, once the library is to be used.
"""

from typing import Any

from flash_attn.cute import interface


def _flash_attn_fwd(*args: Any, **kwargs: Any) -> Any:
    return interface._flash_attn_fwd(*args, **kwargs)[:2]


_flash_attn_bwd = interface._flash_attn_bwd
