"""Computes Gemma 4's decoder layer, and the embedding that it has for each layer.

Its layers pass on more than the hidden states: the inputs of the layers to come, and behind those
the keys and values that some of them borrow. These columns go from layer to layer as Megatron's
`context`, which recomputation keeps without a copy. From the embedding and between pipeline stages
they go as further columns of the hidden states. Both ways carry their gradients back.
"""

import copy
import math
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.transformer_layer import TransformerLayer

from megarl.models.families.gemma4 import GemmaAttention
from megarl.models.spec import ModelSpec
from megarl.training.attention import Packed
from megarl.training.layers import ReplicatedLinear, RMSNorm, summed_over_tp


class PerLayerEmbedding(torch.nn.Module):
    """Makes a short input for each layer, from a table of its own and from the token embeddings."""

    def __init__(self, config: Any, spec: ModelSpec) -> None:
        super().__init__()
        tp = config.tensor_model_parallel_size
        width = spec.size("all_layer_inputs")
        self.table = tensor_parallel.VocabParallelEmbedding(
            math.ceil(spec.vocab / tp) * tp,
            width,
            init_method=config.init_method,
            reduce_scatter_embeddings=True,
            config=config,
        )
        self.projection = ReplicatedLinear(config, spec.hidden, width)
        self.norm = RMSNorm(config, spec.size("layer_input"), config.layernorm_epsilon)

    def forward(
        self, ids: torch.Tensor, vectors: torch.Tensor, is_pad: torch.Tensor | None
    ) -> torch.Tensor:
        """Return the inputs of all layers, [tokens / TP, 1, layers x width].

        Args:
            ids: [1, tokens].
            vectors: their scaled embeddings, [tokens / TP, 1, hidden].
            is_pad: where a lookup gives no gradient, [tokens / TP, 1, 1].
        """
        width = len(self.norm.weight)
        rows = self.table(ids)
        if is_pad is not None:
            rows = torch.where(is_pad, rows.detach(), rows)
        rows = rows * torch.tensor(math.sqrt(width), dtype=rows.dtype)
        projected = self.projection(vectors)[0] / math.sqrt(vectors.shape[-1])
        normed = self.norm(projected.unflatten(-1, (-1, width))).flatten(-2)
        inputs: torch.Tensor = (normed + rows) / math.sqrt(2)
        return inputs


class Gemma4Layer(TransformerLayer):
    """Runs the attention and the MLP that Megatron builds, with Gemma 4's norms, gate and scales.

    Args:
        index: the layer's place in the model, from 0.
        ends_stage: whether its output goes to another pipeline stage.
    """

    layer_scalar: torch.Tensor

    def __init__(
        self, config: Any, spec: ModelSpec, index: int, ends_stage: bool, **options: Any
    ) -> None:
        layer = spec.layer_specs[index]
        config = copy.copy(config)  # Megatron's MLPs take their width only from there
        config.ffn_hidden_size = spec.size(layer.dense_ffn)
        if layer.expert:
            config.moe_shared_expert_intermediate_size = config.ffn_hidden_size
        super().__init__(config=config, **options)
        assert isinstance(layer.mixer, GemmaAttention)
        self._mixer = layer.mixer
        self._ends_stage = ends_stage
        self._input_width = spec.size("layer_input")
        # The lent keys and values are the context's last columns, in the order of their layers.
        self._lent_widths = {
            mixer.kind: mixer.lent_width(spec, config.tensor_model_parallel_size)
            for mixer in spec.mixers
            if isinstance(mixer, GemmaAttention) and mixer.lends
        }

        def norm() -> RMSNorm:
            return RMSNorm(config, spec.hidden, config.layernorm_epsilon)

        dtype = config.params_dtype
        self.attention_output_norm = norm()
        self.mlp_output_norm = norm()
        self.register_buffer("layer_scalar", torch.ones(1, dtype=dtype))
        if self._input_width:
            self.input_gate = ReplicatedLinear(config, spec.hidden, self._input_width)
            self.input_projection = ReplicatedLinear(config, self._input_width, spec.hidden)
            self.input_output_norm = norm()
        if layer.expert:
            self.mlp.use_shared_expert = False  # `_with_experts` calls it, on an input of its own
            self.dense_output_norm = norm()
            self.router_norm = norm()
            self.experts_input_norm = norm()
            self.experts_output_norm = norm()
            self.expert_scales = torch.nn.Parameter(torch.empty(spec.experts, dtype=dtype))
            summed_over_tp(self.expert_scales, config)

    def forward(
        self,
        hidden_states: torch.Tensor,
        *,
        context: torch.Tensor | None,
        packed_seq_params: Packed,
        **_: Any,
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the hidden states and the context, both [tokens / (TP x CP), 1, width]."""
        hidden = hidden_states
        if hidden.shape[-1] > self.config.hidden_size:
            hidden, context = _split_off(hidden, self.config.hidden_size)
            hidden = hidden.contiguous()

        attended, keys_and_values = self.self_attention(
            self.input_layernorm(hidden),
            packed_seq_params=packed_seq_params,
            borrowed=self._borrowed(context),
        )
        hidden = hidden + self.attention_output_norm(attended)
        if self.is_moe_layer:
            update = self._with_experts(hidden)
        else:
            update = self.mlp(self.pre_mlp_layernorm(hidden))[0]
        hidden = hidden + self.mlp_output_norm(update)
        if self._input_width:
            assert context is not None
            own_input, context = _split_off(context, self._input_width)
            gated = F.gelu(self.input_gate(hidden)[0], approximate="tanh") * own_input
            hidden = hidden + self.input_output_norm(self.input_projection(gated)[0])
        hidden = hidden * self.layer_scalar

        if self._mixer.lends:
            # They hold all tokens of this rank's heads. The same rank of a later layer reads them,
            # so they only take the context's shape, and nothing is exchanged.
            lent = torch.stack(keys_and_values).view(len(hidden), 1, -1)
            context = lent if context is None else torch.cat([context, lent], dim=-1)
        if self._ends_stage and context is not None:
            return torch.cat([hidden, context], dim=-1), None
        return hidden, context

    def _borrowed(self, context: torch.Tensor | None) -> torch.Tensor | None:
        """Return the context's columns with this layer's keys and values, unless it has its own."""
        if not self._mixer.borrows:
            return None
        assert context is not None
        widths = list(self._lent_widths.values())
        parts: list[torch.Tensor] = context[..., -sum(widths) :].split(widths, dim=-1)
        return parts[list(self._lent_widths).index(self._mixer.kind)]

    def _with_experts(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the sum of the dense MLP and the routed experts, each between its own norms."""
        dense = self.mlp.shared_experts(self.pre_mlp_layernorm(hidden))
        # Megatron would give the router the experts' input, and knows no scale for each expert.
        router_input = self.router_norm(hidden) / math.sqrt(hidden.shape[-1])
        router = self.mlp.router
        with (
            router.register_forward_pre_hook(lambda _, inputs: (router_input, *inputs[1:])),
            router.register_forward_hook(lambda _, __, out: (out[0] * self.expert_scales, out[1])),
        ):
            routed = self.mlp(self.experts_input_norm(hidden))[0]
        total: torch.Tensor = self.dense_output_norm(dense) + self.experts_output_norm(routed)
        return total


def _split_off(columns: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return views of the first `width` columns and of the others, if there are any."""
    if columns.shape[-1] == width:
        return columns, None
    first, others = columns.split([width, columns.shape[-1] - width], dim=-1)
    return first, others
