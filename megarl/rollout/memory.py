"""Works out what one rank of the engine holds: its weights, and each sequence's KV cache."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from megarl.config import RolloutConfig
from megarl.distributed import device
from megarl.models.spec import ModelSpec
from megarl.utils.errors import UserError

# Of a GPU that the engine has to itself. The rest is for libraries and CUDA graphs.
LARGEST_SHARE = 0.8
WORKING_BYTES = 4 * device.GIB  # assumed, for a decode batch's activations and logits on a GPU
_SPARE_TOKENS = 64  # for partly filled KV blocks and vLLM's null block
_CPU_CACHE_BYTES = 2 * device.GIB


class GpuShare(NamedTuple):
    """Says how much of a GPU the engine may fill with its weights, activations and KV cache."""

    fraction: float
    gpu_bytes: float


@dataclass(frozen=True)
class EngineSizes:
    """Gives the bytes that one rank of a replica needs for a model, under the keys of `rollout`."""

    spec: ModelSpec
    config: RolloutConfig
    dtype: torch.dtype

    @property
    def _itemsize(self) -> int:
        return (self.spec.family.engine_dtype or self.dtype).itemsize

    @property
    def weights(self) -> float:
        spec = self.spec
        count = parameter_count(spec)
        if spec.tied and not device.is_gpu():  # vLLM keeps a packed copy of the LM head
            count += spec.vocab * spec.hidden
        return self._itemsize * count / self.config.tensor_parallel

    @functools.cached_property
    def per_token(self) -> int:
        """Return the bytes of one token's keys and values, in all layers."""
        ranks = self.config.tensor_parallel
        widths = (m.cache_width(self.spec, ranks, device.is_gpu()) for m in self.spec.mixers)
        return sum(widths) * self._itemsize

    @functools.cached_property
    def per_state(self) -> int:
        """Return the bytes that a sequence takes at any length, if some layers are recurrent.

        vLLM gives each layer a block as large as the largest recurrent state.
        """
        spec = self.spec
        state = max(mixer.state_size(spec) for mixer in spec.mixers) * torch.float32.itemsize
        return spec.layers * state // self.config.tensor_parallel

    def sequence(self, length: int) -> int:
        """Return the size of a KV cache that surely holds one sequence of `length` tokens."""
        tokens = length + _SPARE_TOKENS
        if getattr(self.spec.hf_config, "sliding_window", None):  # a window spans a further block
            tokens += _SPARE_TOKENS
        # Padding recurrent states and KV blocks to one size takes up to three times as much.
        return tokens * self.per_token + 3 * self.per_state

    def fixed_cache(self, max_length: int, requests: int) -> int | None:
        """Return the KV cache's size, or None if vLLM is to fill its share of the GPU."""
        one = self.sequence(max_length)
        gib = self.config.kv_cache_gb
        if gib is None:
            return None if device.is_gpu() else max(one, min(one * requests, _CPU_CACHE_BYTES))
        if gib * device.GIB < one:
            raise UserError(
                f"rollout.kv_cache_gb={gib:g} cannot hold one sequence of {max_length} tokens, "
                f"which takes {one / device.GIB:.2g}"
            )
        return int(gib * device.GIB)

    def cache_in(self, share: GpuShare) -> float:
        """Estimate the KV cache that is left in a share of a GPU. It is negative if none is."""
        return share.fraction * share.gpu_bytes - self.weights - WORKING_BYTES


@functools.lru_cache(maxsize=8)
def parameter_count(spec: ModelSpec) -> int:
    """Count a model's parameters, without any LoRA adapters."""
    weights = (weight for weight in spec.weights() if not weight.mapping.is_adapter)
    return sum(math.prod(shape) for weight in weights for shape in weight.shapes.values())
