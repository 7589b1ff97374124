"""Estimates the trainer's memory on each rank by formulas, which answer at once for any layout."""

from typing import NamedTuple

from megarl.distributed import device
from megarl.models.fallback import classes
from megarl.models.spec import ModelSpec
from megarl.planning import parameters
from megarl.planning.shape import JobShape

_UNFUSED = 2  # transformers' layers keep about so many times as much, some of it in float32
_PASSED_ON_COPIES = 3  # of the columns beside the hidden states, which some layers lengthen


class TrainerMemory(NamedTuple):
    """Holds the bytes that one rank's Megatron models need.

    Attributes:
        weights: the actor's.
        state: gradients, the optimizer's state and the other models' weights, on the device.
        working: activations and logits, at the peak of an update.
        always_on_host: the optimizer's state under `actor.optimizer_offload`.
        offloaded: what `actor.offload` moves to the host during a rollout.
    """

    weights: float
    state: float
    working: float
    always_on_host: float
    offloaded: float

    @property
    def resident(self) -> float:
        return self.weights + self.state

    @property
    def peak(self) -> float:
        return self.resident + self.working


def estimated(job: JobShape) -> list[TrainerMemory]:
    """Estimate the memory of a rank of each pipeline stage, if no answer ends before its limit."""
    return [_of_stage(job, pp_rank) for pp_rank in range(job.config.actor.pipeline_parallel)]


def _of_stage(job: JobShape, pp_rank: int) -> TrainerMemory:
    itemsize = job.dtype.itemsize
    trained = [parameters.on_rank(job, spec, pp_rank) for spec in job.trained]
    frozen = [parameters.on_rank(job, spec, pp_rank) for spec in job.frozen]
    weights = [itemsize * count.held for count in trained + frozen]
    gradients = 4 * sum(count.trained for count in trained)
    optimizer = job.optimizer_bytes * sum(count.optimized for count in trained)
    on_host = optimizer if job.config.actor.optimizer_offload else 0
    return TrainerMemory(
        weights=weights[0],
        state=sum(weights[1:]) + gradients + optimizer - on_host,
        working=_working_bytes(job, pp_rank),
        always_on_host=on_host,
        offloaded=sum(weights) + optimizer - on_host,
    )


def layer_bytes(job: JobShape, spec: ModelSpec, index: int) -> float:
    """Estimate what a decoder layer keeps of each of a rank's tokens for the backward pass.

    Under TP and CP a rank's tokens are its share of the micro-batch.
    """
    layer = spec.layer_specs[index]
    itemsize = job.dtype.itemsize
    if layer.expert:
        routed = spec.experts_per_token * (spec.hidden + 3 * spec.ffn)
        mlp = routed + 3 * spec.other_sizes.get("shared_ffn", 0)
    else:
        mlp = 3 * spec.size(layer.dense_ffn)
    norms = 2 * layer.has_input_norms + 2 * layer.has_output_norms
    has_fused_scan = device.is_gpu() and job.config.actor.kernels.delta_net
    scans_in_float32 = layer.mixer.state_size(spec) and not has_fused_scan
    mixer = layer.mixer.activation_bytes(spec, 4 if scans_in_float32 else itemsize)
    kept = ((2 + norms) * spec.hidden + mlp) * itemsize + mixer
    if spec.implementation == "megatron":
        return kept
    scores = 0 if classes.has_fused_attention(spec.hf_config) else spec.heads * job.longest
    return _UNFUSED * kept + scores * (4 + 2 * itemsize)


def _working_bytes(job: JobShape, pp_rank: int) -> float:
    """Estimate the activations and logits that a rank holds at the peak of an update."""
    spec = job.actor
    actor = job.config.actor
    itemsize = job.dtype.itemsize
    shape, count = job.fullest_micro_batches()
    own_tokens = shape.tokens / (actor.tensor_parallel * actor.context_parallel)
    kinds = job.kinds_of_layers(spec, pp_rank)
    layers = {index: layer_bytes(job, spec, index) for index in kinds}
    kept: float = kinds.total() * spec.hidden * itemsize  # each layer's input
    if not actor.recompute:
        kept = sum(layers[index] * number for index, number in kinds.items())
    first_layer = min(job.layers_of(spec, pp_rank))
    passed_on = spec.family.passed_on(spec, first_layer, actor.tensor_parallel)
    kept += _PASSED_ON_COPIES * passed_on * itemsize
    kept *= own_tokens * min(_micro_batches_in_flight(job, pp_rank), count)

    # Only one of these exists at a time: a layer's backward pass, and the two below.
    passing = [own_tokens * max(layers.values()) * (2 if actor.recompute else 1)]
    rows = 0 if spec.lora_rank else spec.vocab / actor.tensor_parallel
    if pp_rank == 0:  # the embedding's gradient, before it is added to the others
        passing.append(itemsize * rows * spec.widest_embedding)
    if pp_rank == actor.pipeline_parallel - 1:
        all_logits = own_tokens * spec.vocab
        chunks = (device.kept_logit_chunks() + 1) * device.logits_per_chunk()
        hidden_states = 4 * own_tokens * actor.tensor_parallel * spec.hidden
        table = rows * spec.hidden
        passing.append(4 * min(chunks, 2 * all_logits) + itemsize * (table + hidden_states))
    return kept + max(passing)


def _micro_batches_in_flight(job: JobShape, pp_rank: int) -> float:
    """Return how many micro-batches' activations a pipeline rank keeps at once, for all its layers.

    The schedules are 1F1B and its interleaved form (Narayanan et al., 2021).
    """
    stages = job.config.actor.pipeline_parallel
    chunks = job.config.actor.virtual_pipeline
    if chunks == 1:
        return stages - pp_rank
    return (2 * (stages - pp_rank - 1) + (chunks - 1) * stages + 1) / chunks
