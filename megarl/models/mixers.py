"""Describes token mixers: the part of a decoder layer through which tokens see earlier tokens.

The rest of megarl never asks which mixer a layer has. It asks the mixer what it caches, what it
costs and how it can be split. A family names a layer's mixer in `LayerSpec.mixer`.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar

if TYPE_CHECKING:
    from megarl.models.spec import ModelSpec


class Mixer:
    """Describes a layer's token mixer. The defaults are those of grouped-query attention.

    Attributes:
        module: the subclass of `training.mixers.base.MixerModule` that computes it, or that class's
            name as "package.module:Class". With None it is Megatron's own `SelfAttention`.
        allows_context_parallel: whether a sequence's tokens may be spread over several ranks.
    """

    module: ClassVar[type | str | None] = None
    allows_context_parallel: ClassVar[bool] = True

    def head_dim(self, spec: "ModelSpec") -> int:
        """Return the width of this layer's attention heads."""
        return spec.head_dim

    def kv_heads(self, spec: "ModelSpec") -> int:
        """Return the number of this layer's key-value heads."""
        return spec.kv_heads

    def cache_width(self, spec: "ModelSpec", tensor_parallel: int, on_gpu: bool) -> int:
        """Return how many KV cache elements one engine rank stores for each token in this layer."""
        heads = max(self.kv_heads(spec) // tensor_parallel, 1)
        return 2 * heads * self.head_dim(spec)  # a key and a value

    def state_size(self, spec: "ModelSpec") -> int:
        """Return the size of this layer's recurrent state for one sequence, in float32 elements."""
        return 0

    def flops(self, spec: "ModelSpec", tokens: int, attended_pairs: int) -> int:
        """Return the FLOPs of this layer's forward pass, apart from products with its weights.

        Args:
            attended_pairs: the number of pairs of a token and a token that it can see.
        """
        return 4 * attended_pairs * spec.heads * self.head_dim(spec)

    def activation_bytes(self, spec: "ModelSpec", itemsize: int) -> int:
        """Return about how many bytes this layer keeps of each token for the backward pass.

        Args:
            itemsize: the bytes of one number in the model's precision.
        """
        return (3 * spec.heads + 4 * self.kv_heads(spec)) * self.head_dim(spec) * itemsize

    def split_sizes(self, spec: "ModelSpec") -> tuple[int, ...]:
        """Return the sizes, such as numbers of heads, that tensor parallel must divide evenly."""
        return spec.heads, (spec.heads + 2 * self.kv_heads(spec)) * self.head_dim(spec)

    def heads(self, spec: "ModelSpec") -> int:
        """Return the number of heads that tensor and context parallel divide among their ranks."""
        return spec.heads

    def exchanged_width(self, spec: "ModelSpec") -> int:
        """Return how many numbers of each token pass through context parallel's all-to-alls."""
        # Queries and outputs, and keys and values.
        return 2 * (spec.heads + self.kv_heads(spec)) * self.head_dim(spec)

    def engine_arguments(self, on_gpu: bool) -> dict[str, Any]:
        """Return the arguments that vLLM needs in order to compute this layer rightly."""
        return {}


class RecurrentMixer(Mixer, ABC):
    """Describes a recurrent layer, such as linear attention: a fixed-size state and no KV cache."""

    allows_context_parallel = False

    @abstractmethod
    def state_size(self, spec: "ModelSpec") -> int: ...

    @abstractmethod
    def split_sizes(self, spec: "ModelSpec") -> tuple[int, ...]: ...

    def cache_width(self, spec: "ModelSpec", tensor_parallel: int, on_gpu: bool) -> int:
        return 0

    def flops(self, spec: "ModelSpec", tokens: int, attended_pairs: int) -> int:
        return 4 * tokens * self.state_size(spec)  # each token writes the state and reads it

    def engine_arguments(self, on_gpu: bool) -> dict[str, Any]:
        # A prefix cache of states needs chunked prefill, which is off on a CPU.
        return {} if on_gpu else {"enable_prefix_caching": False}
