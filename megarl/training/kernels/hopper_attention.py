"""Puts FlashAttention 3 or 4 behind torch's attention, which is FlashAttention 2 by itself."""

import functools

from torch.nn import attention
from torch.nn.attention import _fa4

from megarl.distributed import device
from megarl.utils.errors import UserError


def switch(is_wanted: bool) -> None:
    """Make this process's attention use Hopper's own kernels if they are installed, or torch's."""
    name = device.hopper_attention()
    if name is None or is_wanted == (attention.current_flash_attention_impl() == name):
        return
    if not is_wanted:
        attention.restore_flash_attention_impl()
        return
    adapted = functools.partial(
        _fa4.register_flash_attention_fa4, "megarl.compat.flash_attention_4"
    )
    attention.register_flash_attention_impl("FA4", register_fn=adapted)
    try:
        attention.activate_flash_attention_impl(name)
    except Exception as error:  # such as a build for another torch
        raise UserError(
            f"{name} is installed but does not load: {error}. Reinstall it, or set "
            "actor.kernels.hopper_attention=false."
        ) from error
