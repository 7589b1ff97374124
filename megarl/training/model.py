"""Builds this rank's part of Megatron's GPTModel from a `ModelSpec`."""

import functools
import math
import pkgutil
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from megarl.compat import megatron_cpu, megatron_moe
from megarl.config import ActorConfig
from megarl.distributed import device
from megarl.models import traces
from megarl.models.spec import ModelSpec
from megarl.training import context_parallel, dispatch, grouped_gemm, vision
from megarl.training.attention import Packed
from megarl.training.layer_spec import block_spec, shape_residuals
from megarl.training.logprobs import Vocabulary, chunk_columns, log_probs_and_entropy
from megarl.training.packing import MicroBatch


def transformer_config(
    spec: ModelSpec, dtype: torch.dtype, actor: ActorConfig
) -> TransformerConfig:
    """Return Megatron's config for a model, at the parallel layout that `actor` gives."""
    tp = actor.tensor_parallel
    pp = actor.pipeline_parallel
    recompute = actor.recompute
    stages = [["decoder"] * size for size in spec.stage_sizes(actor.stages)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    common = functools.partial(
        TransformerConfig,
        num_layers=spec.layers,
        hidden_size=spec.hidden,
        ffn_hidden_size=spec.dense_ffn,
        num_attention_heads=spec.heads,
        num_query_groups=spec.kv_heads,
        kv_channels=spec.head_dim,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=F.silu,
        use_te_activation_func=True,  # despite its name: the module that the layer's spec names
        gradient_accumulation_fusion=megatron_cpu.accumulates_in_place(
            dtype, actor.kernels.accumulation
        ),
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=tp,
        sequence_parallel=tp > 1,
        pipeline_model_parallel_size=pp,
        pipeline_model_parallel_layout=stages if pp > 1 else None,
        virtual_pipeline_model_parallel_size=interleaving(actor),
        context_parallel_size=actor.context_parallel,
        # The interleaved schedule can deadlock on the exchange of shapes, so it gets one length.
        variable_seq_lengths=not interleaving(actor),
        moe_token_dispatcher_type="alltoall",  # variable lengths ask for it, even without experts
        batch_p2p_comm=False,
        calculate_per_token_loss=True,  # Megatron then sums, and the loss alone divides
        use_cpu_initialization=not device.is_gpu(),
        perform_initialization=False,
        recompute_granularity="full" if recompute else None,
        recompute_method="uniform" if recompute else None,
        recompute_num_layers=1 if recompute else None,
        **(_expert_options(spec, actor) if spec.experts else {}),
    )
    return common(**spec.family.megatron_options(spec.hf_config))


def interleaving(actor: ActorConfig) -> int | None:
    """Return Megatron's virtual pipeline size, which is None if stages are not interleaved."""
    return actor.virtual_pipeline if actor.virtual_pipeline > 1 else None


def _expert_options(spec: ModelSpec, actor: ActorConfig) -> dict[str, Any]:
    return {
        "num_moe_experts": spec.experts,
        "moe_ffn_hidden_size": spec.ffn,
        "moe_shared_expert_intermediate_size": spec.other_sizes.get("shared_ffn"),
        "moe_router_topk": spec.experts_per_token,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "expert_model_parallel_size": actor.expert_parallel,
        "expert_tensor_parallel_size": 1,
    }


class ModelChunk(GPTModel):
    """Holds one pipeline stage of a model.

    The last stage returns hidden states, not logits. `head` turns those into log-probs.

    Args:
        chunk: which of this rank's stages it is. Only interleaving gives a rank more than one.
    """

    def __init__(
        self, spec: ModelSpec, config: TransformerConfig, actor: ActorConfig, chunk: int
    ) -> None:
        dtype = config.params_dtype
        with_te = actor.transformer_engine is not False and device.has_transformer_engine(dtype)
        is_grouped = grouped_gemm.is_used(spec, dtype, actor.grouped_gemm)
        stage = chunk * actor.pipeline_parallel + parallel_state.get_pipeline_model_parallel_rank()
        sizes = spec.stage_sizes(actor.stages)
        indices = range(sum(sizes[:stage]), sum(sizes[: stage + 1]))
        tp = parallel_state.get_tensor_model_parallel_group()
        vocabulary_rows = math.ceil(spec.vocab / tp.size())
        super().__init__(
            config,
            block_spec(spec, config, indices, with_te, is_grouped),
            vocab_size=vocabulary_rows * tp.size(),
            max_sequence_length=spec.context,
            pre_process=stage == 0,
            post_process=stage == actor.stages - 1,
            share_embeddings_and_output_weights=spec.tied,
            position_embedding_type="none",
            vp_stage=chunk if interleaving(actor) else None,
        )
        self.spec = spec
        self.stage = stage
        self.may_skip_parameters = spec.trains_tower  # which a rank without an image does not use
        start = tp.rank() * vocabulary_rows
        size = min(vocabulary_rows, spec.vocab - start)
        self.vocabulary = Vocabulary(start, size, tp, cap=spec.family.logit_cap(spec.hf_config))

        if spec.values and self.post_process:
            self.output_layer = torch.nn.Linear(spec.hidden, spec.values, bias=False, dtype=dtype)
        for index, layer in zip(indices, self.decoder.layers, strict=True):
            self._complete_layer(layer, index, is_grouped)
        if spec.tower and self.pre_process:
            self.tower = vision.build_tower(spec, config)
        if self.pre_process and spec.family.embedding_mappings(spec.hf_config):
            assert spec.family.embedding_module
            extension = pkgutil.resolve_name(spec.family.embedding_module)
            self.embedding.extension = extension(config, spec)
        self.to(device.current())
        if spec.lora_rank:
            self.requires_grad_(False)

        self._embedding_scale, self._logit_divisor = spec.family.scales(spec.hf_config)
        if self.pre_process:
            self.embedding.register_forward_hook(self._after_embedding, with_kwargs=True)
        self._ropes = [
            (frequencies.repeat(2).to(device.current()), factor)
            for frequencies, factor in spec.family.ropes(spec.hf_config)
        ]
        self._rope_axes = None
        if spec.tower and spec.tower.has_three_axes:
            self._rope_axes = spec.family.rope_axes(spec.hf_config).to(device.current())

    def _complete_layer(self, layer: Any, index: int, is_grouped: bool) -> None:
        """Add the model's residual scaling, expert options and image inputs to a built layer."""
        spec = self.spec
        if not spec.family.layer_module:
            shape_residuals(layer, spec.layer_specs[index])
        if spec.layer_specs[index].expert:
            dispatch.install(layer.mlp)
            if self.config.add_bias_linear and not is_grouped:
                megatron_moe.allow_expert_biases(layer.mlp.experts)
        if spec.tower and index < spec.tower.extra_levels:
            vision.add_extra_level(layer, spec.hidden)

    def _after_embedding(self, _: Any, __: Any, kwargs: Any, vectors: torch.Tensor) -> torch.Tensor:
        """Scale the token embeddings, and stop the pad token's gradient, as transformers does."""
        pad = getattr(self.spec.hf_config, "pad_token_id", None)
        is_pad = None
        if pad is not None:
            tp = self.vocabulary.group
            own_ids = kwargs["input_ids"][0].chunk(tp.size())[tp.rank()]
            is_pad = own_ids[:, None, None] == pad % self.spec.vocab  # older configs have -1
            vectors = torch.where(is_pad, vectors.detach(), vectors)
        if self._embedding_scale != 1:
            vectors = vectors * torch.tensor(self._embedding_scale, dtype=vectors.dtype)
        if hasattr(self.embedding, "extension"):
            further = self.embedding.extension(kwargs["input_ids"], vectors, is_pad)
            vectors = torch.cat([vectors, further], dim=-1)
        if self.spec.lora_rank:  # or a recomputed layer would get no backward pass
            vectors = vectors.detach().requires_grad_()
        return vectors

    def _postprocess(self, hidden_states: torch.Tensor, **_: Any) -> torch.Tensor:
        """Replace Megatron's output layer: return the final hidden states, not the logits."""
        return hidden_states

    def inputs(self, micro: MicroBatch, with_routes: bool = False) -> dict[str, Any]:
        """Return the keyword arguments with which Megatron's model is called for a micro-batch.

        Args:
            with_routes: passes on the experts that the engine chose, if the batch has them.
        """
        spec = self.spec
        has_images = vision.has_images(micro)
        positions = micro.layout.positions[:, None]
        if has_images and self._rope_axes is not None:
            positions = vision.three_axis_positions(micro)[:, self._rope_axes]
        ropes = []
        dtype = self.config.params_dtype
        for frequencies, factor in self._ropes:
            angles = positions[:, None] * frequencies
            ropes.append(((angles.cos() * factor).to(dtype), (angles.sin() * factor).to(dtype)))

        routes = micro.routes() if with_routes else None

        own = context_parallel.own_slice(len(positions))
        ids = micro.input_ids()[None, own] if self.pre_process else None
        embedded = None
        if has_images and self.pre_process:
            embedded = self.embedding(input_ids=ids, position_ids=None)
            first = own.start + self.vocabulary.group.rank() * len(embedded)
            recomputes = bool(self.config.recompute_granularity)
            embedded = vision.with_features(embedded, first, micro, spec, self.tower, recomputes)
        return {
            "input_ids": ids,
            "decoder_input": embedded,
            "position_ids": None,
            "attention_mask": None,
            "packed_seq_params": Packed(
                qkv_format="thd", layout=micro.layout, ropes=ropes, routes=routes
            ),
        }

    def places(self) -> dict[str, torch.nn.Module]:
        """Return this pipeline stage's embedding and layers by name, to trace their outputs."""
        layers = self.decoder.layers
        embedding = self.embedding if self.pre_process else None
        return traces.places(embedding, layers, layers[0].layer_number - 1)

    def head(
        self, hidden: torch.Tensor, micro: MicroBatch, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return each trained token's log-prob and the entropy where it was drawn.

        A critic returns the value there, and None.

        Args:
            hidden: the final hidden states, [tokens / (TP x CP), 1, hidden].

        Returns:
            Tensors [trained_tokens], in the order of `micro.rows`.
        """
        if self.config.sequence_parallel:
            # A shard of the vocabulary gives a part of the gradient; a value head gives it all.
            hidden = tensor_parallel.gather_from_sequence_parallel_region(
                hidden, tensor_parallel_output_grad=not self.spec.values
            )
        outputs, entropy = self._predicted(hidden, micro, temperature)
        of_tokens = functools.partial(torch.index_select, dim=0, index=micro.targets.predictions)
        return of_tokens(outputs), None if entropy is None else of_tokens(entropy)

    def _predicted(
        self, hidden: torch.Tensor, micro: MicroBatch, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Return the log-prob and entropy of each distinct (prefix, target) pair in a micro-batch.

        Under context parallel each rank makes those at its own tokens, and all get all.
        """
        positions = micro.targets.positions
        targets = micro.targets.tokens
        if context_parallel.size() == 1:
            return self._outputs(hidden.squeeze(1).index_select(0, positions), targets, temperature)
        own = context_parallel.own_slice(len(micro.layout.positions))
        first = micro.predictions_before(own.start)
        last = micro.predictions_before(own.stop)
        hidden = hidden.squeeze(1).index_select(0, positions[first:last] - own.start)
        outputs, entropy = self._outputs(hidden, targets[first:last], temperature)
        join = functools.partial(context_parallel.joined, first=first, total=len(positions))
        return join(outputs), None if entropy is None else join(entropy)

    def _outputs(
        self, hidden: torch.Tensor, targets: torch.Tensor, temperature: float
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.spec.values:
            return hidden.float() @ self.output_layer.weight[0].float(), None
        tied = self.share_embeddings_and_output_weights
        return log_probs_and_entropy(
            hidden,
            self.shared_embedding_or_output_weight() if tied else self.output_layer.weight,
            targets,
            self.vocabulary,
            temperature * self._logit_divisor,
            chunk_columns=chunk_columns(len(hidden), device.logits_per_chunk()),
            kept_chunks=device.kept_logit_chunks(),
        )


def recording(chunks: Sequence[ModelChunk]) -> AbstractContextManager[traces.Trace]:
    """Record the hidden states after the embedding and after each layer, for all tokens."""

    def hidden(output: Any) -> Any:
        part = output[0] if isinstance(output, tuple) else output
        part = part[..., : chunks[0].spec.hidden].contiguous()  # without what else is passed on
        group = parallel_state.get_tensor_and_context_parallel_group()
        return tensor_parallel.gather_from_sequence_parallel_region(part, group=group)

    modules = {name: module for chunk in chunks for name, module in chunk.places().items()}
    return traces.recording(modules, hidden)
