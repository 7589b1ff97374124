"""How FlashAttention 4 gets behind torch's attention. The library itself needs a GPU."""

import sys
import types

import pytest
import torch
from torch.nn import attention
from torch.nn.attention import _fa4

from megarl.distributed import device
from megarl.training.kernels import hopper_attention
from megarl.utils.errors import UserError


def forward_of_the_library(query, key, value, **options):
    """Return what flash-attn-4 4.0.0b43 does: an output, a log-sum-exp and three more values."""
    return query + key + value, query.sum(dim=-1), None, None, None


def test_torch_can_unpack_flash_attention_4_until_the_key_turns_it_off(monkeypatch):
    interface = types.SimpleNamespace(_flash_attn_fwd=forward_of_the_library, _flash_attn_bwd=None)
    monkeypatch.setitem(sys.modules, "flash_attn.cute", types.SimpleNamespace(interface=interface))
    monkeypatch.setattr(device, "hopper_attention", lambda: "FA4")
    hopper_attention.switch(True)
    assert attention.current_flash_attention_impl() == "FA4"
    ones = torch.ones(2, 1, 8)
    output, lse = _fa4._fa4_run_forward(
        ones, ones, ones, None, None, 2, 2, None, True, -1, 0, seqused_k=None
    )
    assert (output == 3).all() and (lse == 8).all()
    hopper_attention.switch(False)
    assert attention.current_flash_attention_impl() is None


def test_a_library_that_does_not_load_names_the_key(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    monkeypatch.setattr(device, "hopper_attention", lambda: "FA3")
    with pytest.raises(UserError, match=r"FA3 is installed but .*hopper_attention=false"):
        hopper_attention.switch(True)
    hopper_attention.switch(False)
