"""Defines the base class of the modules that compute a layer's attention or recurrence."""

from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel

from megarl.models.spec import ModelSpec


class MixerModule(torch.nn.Module):
    """Takes the place of Megatron's `SelfAttention` in a decoder layer.

    A subclass makes its parameters in `build`. Its `forward(hidden, *, packed_seq_params, **_)`
    takes [tokens / TP, 1, hidden] and returns that shape, with None for a bias. Sequences may share
    prefixes, so `packed_seq_params.layout` says which token follows which. Megatron's own mixers
    cannot be used: they need Transformer Engine, refuse packed rows or know no shared prefix.

    Attributes:
        config: Megatron's `TransformerConfig`.
        layer: this layer's `LayerSpec`.
        tp: the number of tensor-parallel (TP) ranks, among which the heads are divided.
    """

    def __init__(
        self, config: Any, spec: ModelSpec, backend: Any, layer_number: int, **_: Any
    ) -> None:
        super().__init__()
        self.config = config
        self.spec = spec
        self.layer = spec.layer_specs[layer_number - 1]
        self.tp = config.tensor_model_parallel_size
        self._backend = backend
        self.build()

    def build(self) -> None:
        """Create this attention layer's parameters, as the family's weight mappings name them."""
        raise NotImplementedError

    def column_parallel(self, inputs: int, outputs: int) -> Any:
        """Make a column-parallel linear layer, with this TP rank's outputs for all tokens."""
        linear = self._backend.column_parallel_linear()
        return linear(inputs, outputs, gather_output=False, **self._linear_options())

    def row_parallel(self, inputs: int) -> Any:
        """Make a row-parallel linear layer, whose output is this TP rank's share of the tokens."""
        linear = self._backend.row_parallel_linear()
        return linear(inputs, self.spec.hidden, input_is_parallel=True, **self._linear_options())

    def sharded_parameter(self, rows: int, *shape: int) -> torch.nn.Parameter:
        """Make this TP rank's share of the rows of a parameter [rows, *shape], to be loaded."""
        values = torch.empty(rows // self.tp, *shape, dtype=self.config.params_dtype)
        return torch.nn.Parameter(values)

    def split_by_kv_head(
        self, projected: torch.Tensor, kv_heads: int, widths: list[int]
    ) -> list[torch.Tensor]:
        """Split this TP rank's outputs of a fused QKV projection, [tokens, outputs / TP].

        Args:
            widths: of the parts that each key-value head has there, with its queries first.

        Returns:
            This rank's queries [tokens, width], and each other part [tokens, kv heads, width].
        """
        sharers = max(self.tp // kv_heads, 1)  # the ranks that have parts of one KV head
        kv_head, part = divmod(parallel_state.get_tensor_model_parallel_rank(), sharers)
        if sharers > 1:
            projected = tensor_parallel.all_gather_last_dim_from_tensor_parallel_region(projected)
            projected = projected.chunk(kv_heads, dim=-1)[kv_head]
        queries, *others = projected.unflatten(-1, (-1, sum(widths))).split(widths, dim=-1)
        return [queries.flatten(1).chunk(sharers, dim=1)[part], *others]

    def _linear_options(self) -> dict[str, Any]:
        return {
            "config": self.config,
            "init_method": self.config.init_method,
            "bias": False,
            "skip_bias_add": True,
            "is_expert": False,
        }
