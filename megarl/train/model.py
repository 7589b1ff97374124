"""Builds this rank's part of Megatron's GPTModel from a Hugging Face model's shape."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

from megarl.config import ActorConfig
from megarl.dist import device
from megarl.models import traces
from megarl.models.families import QK_NORMS, QKV_BIAS
from megarl.models.spec import ModelSpec
from megarl.train import cpu, transformer_engine
from megarl.train.layers import Packed, PackedAttention, RMSNorm, SwiGlu
from megarl.train.logprobs import Vocabulary, log_probs_and_entropy
from megarl.train.packing import MicroBatch


def _transformer_config(spec: ModelSpec, dtype: torch.dtype, recompute: bool) -> TransformerConfig:
    tp = parallel_state.get_tensor_model_parallel_world_size()
    pp = parallel_state.get_pipeline_model_parallel_world_size()
    stages = [["decoder"] * size for size in spec.stage_sizes(pp)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return TransformerConfig(
        num_layers=spec.layers,
        hidden_size=spec.hidden,
        ffn_hidden_size=spec.ffn,
        num_attention_heads=spec.heads,
        num_query_groups=spec.kv_heads,
        kv_channels=spec.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=spec.hf_config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        use_te_activation_func=True,  # despite its name: the module that the layer's spec names
        gradient_accumulation_fusion=cpu.accumulates_in_place(dtype),
        add_bias_linear=False,
        add_qkv_bias=spec.family.has(QKV_BIAS.megatron),
        qk_layernorm=spec.family.has(QK_NORMS[0].megatron),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        pipeline_model_parallel_size=pp,
        pipeline_model_parallel_layout=stages if pp > 1 else None,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths ask for it, even without experts
        batch_p2p_comm=False,
        calculate_per_token_loss=True,  # Megatron then sums, and the loss alone divides
        use_cpu_initialization=not device.is_gpu(),
        perform_initialization=False,
        recompute_granularity="full" if recompute else None,
        recompute_method="uniform" if recompute else None,
        recompute_num_layers=1 if recompute else None,
    )


def _layer_specs(config: TransformerConfig, layers: int, with_te: bool) -> Any:
    layer = get_gpt_layer_local_spec(normalization="RMSNorm", qk_layernorm=config.qk_layernorm)
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = PackedAttention
    layer.submodules.mlp.submodules.activation_func = SwiGlu
    norm = transformer_engine.use_in(layer) if with_te else RMSNorm
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = norm
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = norm
    return TransformerBlockSubmodules(layer_specs=[layer] * layers, layer_norm=norm)


class Policy(GPTModel):
    """A GPTModel whose last stage ends at the hidden states. `head` does the rest."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, actor: ActorConfig) -> None:
        config = _transformer_config(spec, dtype, actor.recompute)
        with_te = actor.transformer_engine is not False and device.has_transformer_engine(dtype)
        stage = parallel_state.get_pipeline_model_parallel_rank()
        layers = spec.stage_sizes(config.pipeline_model_parallel_size)[stage]
        tp = parallel_state.get_tensor_model_parallel_group()
        rows = math.ceil(spec.vocab / tp.size())
        super().__init__(
            config,
            _layer_specs(config, layers, with_te),
            vocab_size=rows * tp.size(),
            max_sequence_length=spec.context,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=spec.tied,
            position_embedding_type="none",
        )
        if spec.values and self.post_process:
            self.output_layer = torch.nn.Linear(spec.hidden, spec.values, bias=False, dtype=dtype)
        self.to(device.current())
        self.spec = spec
        start = tp.rank() * rows
        self.vocabulary = Vocabulary(start, min(rows, spec.vocab - start), tp)
        frequencies, self.rope_factor = spec.rope()
        self.rope_frequencies = frequencies.repeat(2).to(device.current())

    def _postprocess(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        return hidden_states

    def inputs(self, micro: MicroBatch) -> dict[str, Any]:
        """The arguments of `forward`."""
        angles = micro.layout.positions[:, None, None] * self.rope_frequencies
        cos, sin = (
            (wave * self.rope_factor).to(self.config.params_dtype)
            for wave in (angles.cos(), angles.sin())
        )
        return {
            "input_ids": micro.input_ids()[None] if self.pre_process else None,
            "position_ids": None,
            "attention_mask": None,
            "packed_seq_params": Packed(qkv_format="thd", layout=micro.layout, cos=cos, sin=sin),
        }

    def recording(self) -> AbstractContextManager[traces.Trace]:
        def hidden(output: Any) -> Any:
            part = output[0] if isinstance(output, tuple) else output
            return tensor_parallel.gather_from_sequence_parallel_region(part)

        layers = self.decoder.layers
        embedding = self.embedding if self.pre_process else None
        return traces.recording(
            traces.places(embedding, layers, layers[0].layer_number - 1), hidden
        )

    def head(
        self, hidden: torch.Tensor, micro: MicroBatch, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each trained token's log-prob and the entropy where it was drawn, or the value there."""
        if self.config.sequence_parallel:
            # A shard of the vocabulary gives a part of the gradient; a value head gives it all.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=not self.spec.values
            )
        hidden = hidden.squeeze(1).index_select(0, micro.predicting_positions())
        if self.spec.values:
            return hidden.float() @ self.output_layer.weight[0].float(), None
        tied = self.share_embeddings_and_output_weights
        return log_probs_and_entropy(
            hidden,
            self.shared_embedding_or_output_weight() if tied else self.output_layer.weight,
            micro.gather("tokens"),
            self.vocabulary,
            temperature,
            chunk_tokens=max(
                1, device.logits_per_chunk() * self.vocabulary.group.size() // self.vocab_size
            ),
            kept_chunks=device.kept_logit_chunks(),
        )
