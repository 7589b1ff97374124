"""Estimates a rank's memory in each phase, from the model's shape and the config alone."""

import math
from collections import Counter
from dataclasses import dataclass

from megarl.config import ActorConfig
from megarl.distributed import device
from megarl.models.families import EMBEDDING
from megarl.models.sharding import shard_shape
from megarl.models.spec import ModelSpec

Parts = dict[str, float]  # bytes, by what they hold
# Python, torch, vLLM and Megatron on CPU; the CUDA context and NCCL's buffers on GPU.
_LIBRARIES_ON_CPU = 1.0 * device.GIB
_LIBRARIES_ON_GPU = 2.0 * device.GIB


@dataclass(frozen=True)
class EnginePlan:
    """Holds the rollout engine's settings that decide its memory."""

    tensor_parallel: int
    cache_bytes: int | None  # with None the KV cache fills the engine's share of the GPU
    sleeps: bool
    offloads: bool  # the trainer does, while the engine works


@dataclass(frozen=True)
class MemoryPlan:
    """Holds the models, the layout and the batch sizes that decide a job's memory."""

    actor: ActorConfig
    ranks: int
    itemsize: int  # bytes of a weight
    trained: list[ModelSpec]  # the actor, and any critic
    frozen: list[ModelSpec]  # any reference and teacher
    engine: EnginePlan | None
    groups: int  # in a mini-batch
    prompt_tokens: int
    answers: int  # in a group
    longest: int  # prompt and answer


def by_phase(plan: MemoryPlan, pp_rank: int, device_bytes: float) -> dict[str, Parts]:
    """Estimate what a rank's memory holds in each phase of a step, if no answer ends early.

    Args:
        pp_rank: the rank's pipeline stage.
        device_bytes: all memory of the device, of which the engine may fill a share.
    """
    itemsize = plan.itemsize
    spec = plan.trained[0]
    counts = [_parameters(m, plan.actor, plan.ranks, pp_rank) for m in plan.trained + plan.frozen]
    trained = sum(counts[: len(plan.trained)], Counter[str]())
    optimizer_bytes = 8 if itemsize == 4 else 12  # two moments, and float32 masters if needed
    weights: Parts = {"weights": itemsize * counts[0]["held"]}
    trainer = weights | {
        "gradients": 4 * trained["trained"],
        "optimizer": optimizer_bytes * trained["optimized"],
        "other models": itemsize * sum(count["held"] for count in counts[1:]),
    }
    libraries = {"libraries": _LIBRARIES_ON_GPU if device.is_gpu() else _LIBRARIES_ON_CPU}
    updating = libraries | trainer | _working_memory(plan, pp_rank)
    if plan.engine is None:
        return {"update": updating}

    numbers = sum(map(math.prod, spec.with_adapters(0, 0).tensor_shapes().values()))
    if spec.tied and not device.is_gpu():  # vLLM keeps a packed copy of the LM head
        numbers += spec.vocab * spec.hidden
    engine_weights = {"engine": itemsize * numbers / plan.engine.tensor_parallel}
    share = device.engine_share(plan.engine.sleeps, plan.engine.offloads) * device_bytes
    cache = plan.engine.cache_bytes or max(share - engine_weights["engine"], 0)
    engine = engine_weights | {"KV cache": cache}

    sleeps = plan.engine.sleeps and device.sleep_frees_memory()
    offloads = plan.engine.offloads and device.sleep_frees_memory()
    bucket = {"bucket": 3 * itemsize * max(device.weights_per_bucket(), spec.vocab * spec.hidden)}
    syncing = (weights if offloads else trainer) | (engine_weights if sleeps else engine)
    return {
        "weight sync": libraries | syncing | bucket,
        "rollout": libraries | ({} if offloads else trainer) | engine,
        "update": updating | ({} if sleeps else engine),
    }


def _layers(spec: ModelSpec, actor: ActorConfig, pp_rank: int) -> list[int]:
    """Return the indices of the decoder layers that the ranks of one pipeline stage hold."""
    sizes = spec.stage_sizes(actor.stages)
    owners = [stage % actor.pipeline_parallel for stage, n in enumerate(sizes) for _ in range(n)]
    return [layer for layer, owner in enumerate(owners) if owner == pp_rank]


def _parameters(spec: ModelSpec, actor: ActorConfig, ranks: int, pp_rank: int) -> Counter[str]:
    """Count the parameters that a rank holds, trains, and keeps the optimizer's state of."""
    stages = actor.pipeline_parallel
    layers = _layers(spec, actor, pp_rank)
    is_first = pp_rank == 0
    is_last = pp_rank == stages - 1
    counts = Counter[str]()
    for weight in spec.weights():
        if weight.is_towers:
            is_here = is_first
        elif weight.mapping is EMBEDDING:
            is_here = is_first or (spec.tied and is_last)
        elif weight.layer is None:
            is_here = is_last
        else:
            is_here = weight.layer in layers
        if not is_here:
            continue

        size = math.prod(shard_shape(weight, actor.tensor_parallel))
        model_ranks = stages * actor.tensor_parallel  # the others share the optimizer's state
        if weight.expert is not None:
            size //= actor.expert_parallel
            model_ranks = stages * actor.expert_parallel
        counts["held"] += size
        if spec.is_trained(weight):
            counts["trained"] += size
            counts["optimized"] += size * model_ranks // ranks
    return counts


def _micro_batch(plan: MemoryPlan) -> tuple[int, int]:
    """Return a micro-batch's token budget, and how many tokens it is expected to really hold."""
    actor = plan.actor
    answer = plan.longest - plan.prompt_tokens
    budget = actor.max_tokens_per_microbatch or device.default_microbatch_tokens()
    tokens = plan.groups * (plan.prompt_tokens + plan.answers * answer)
    share = tokens / (plan.ranks // actor.ranks_per_replica)
    count = max(math.ceil(share / (budget * actor.context_parallel)), actor.pipeline_parallel)
    return max(math.ceil(share / count), plan.longest), count


def _layer_bytes(spec: ModelSpec, itemsize: int) -> int:
    """Estimate the bytes that one decoder layer keeps of one token for the backward pass."""
    mlp = spec.experts_per_token * (4 * spec.ffn + spec.hidden) if spec.experts else 3 * spec.ffn
    shared_expert = 3 * spec.other_sizes.get("shared_ffn", 0)
    mixer = max(mixer.activation_bytes(spec, itemsize) for mixer in spec.mixers)
    return (4 * spec.hidden + mlp + shared_expert) * itemsize + mixer


def _working_memory(plan: MemoryPlan, pp_rank: int) -> Parts:
    """Estimate the activations and logits that a rank holds at the peak of an update."""
    spec = plan.trained[0]
    actor = plan.actor
    tp = actor.tensor_parallel
    stages = actor.pipeline_parallel
    tokens, count = _micro_batch(plan)

    # A stage keeps activations of each micro-batch that the later stages have not yet finished.
    in_flight = stages - pp_rank if actor.virtual_pipeline == 1 else 1.5 * stages
    layers = len(_layers(spec, actor, pp_rank)) * min(in_flight, count)
    layer_bytes = _layer_bytes(spec, plan.itemsize)
    if actor.recompute:  # each layer's input, and all of the one layer that is recomputed
        token_bytes = layers * spec.hidden * plan.itemsize + layer_bytes
    else:
        token_bytes = layers * layer_bytes
    parts: Parts = {"activations": tokens * token_bytes / (tp * actor.context_parallel)}

    # The gradients of the LM head and the embedding exist once more before they are added up.
    table = 0 if spec.lora_rank else spec.vocab * spec.hidden / tp
    if pp_rank == stages - 1:
        chunks = (device.kept_logit_chunks() + 2) * device.logits_per_chunk()
        parts["logits"] = 4 * (min(chunks, 2 * tokens * spec.vocab / tp) + table)
    if pp_rank == 0:
        parts["activations"] += plan.itemsize * table
    return parts
