"""Makes vLLM's top-k and top-p keep every token that ties with the last one they keep.

In bfloat16 many logits are equal. Of those at the threshold, vLLM's Triton kernels keep the lowest
ids. Its torch code keeps all under top-k, and under top-p those that its sort happens to put last.
The trainer must truncate just as the engine does (training/nucleus.py), so both keep them all.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.sample.ops import topk_topp_sampler

Truncate = Callable[..., torch.Tensor]


@functools.cache
def keep_ties() -> None:
    """Patch the one function through which all of vLLM's samplers apply top-k and top-p."""
    kind = "triton" if topk_topp_sampler.HAS_TRITON else "pytorch"
    name = f"apply_top_k_top_p_{kind}"
    original = getattr(topk_topp_sampler, name)
    setattr(topk_topp_sampler, name, functools.partial(_truncate_keeping_ties, original))


def _truncate_keeping_ties(
    original: Truncate,
    logits: torch.Tensor,
    k: torch.Tensor | None,
    p: torch.Tensor | None,
    **options: Any,
) -> torch.Tensor:
    """Apply top-k and then top-p in place to logits [requests, vocabulary], keeping all ties."""

    def mask_below_lowest(truncated: torch.Tensor) -> None:
        lowest = truncated.nan_to_num_(neginf=torch.inf).amin(dim=-1, keepdim=True)
        logits.masked_fill_(logits < lowest, -torch.inf)

    # One after the other, since the ties that top-k keeps count in the probability for top-p.
    if k is not None:
        mask_below_lowest(original(logits.clone(), k, None, **options))
    if p is not None:
        mask_below_lowest(original(logits.clone(), None, p, **options))
    return logits
