"""Estimates a rank's memory in each phase, from the model's shape and the config alone."""

import math
from collections import Counter

from megarl.builder import Job
from megarl.config import ActorConfig
from megarl.distributed import device
from megarl.models.families import EMBEDDING
from megarl.models.sharding import shard_shape
from megarl.models.spec import ModelSpec

Parts = dict[str, float]  # bytes, by what they hold
# Python, torch, vLLM and Megatron on CPU; the CUDA context and NCCL's buffers on GPU.
_LIBRARIES = {False: 1.0 * device.GIB, True: 2.0 * device.GIB}


def _layers(spec: ModelSpec, actor: ActorConfig, pp_rank: int) -> list[int]:
    sizes = spec.stage_sizes(actor.stages)
    owners = [stage % actor.pipeline_parallel for stage, n in enumerate(sizes) for _ in range(n)]
    return [layer for layer, owner in enumerate(owners) if owner == pp_rank]


def _parameters(spec: ModelSpec, actor: ActorConfig, ranks: int, pp_rank: int) -> Counter[str]:
    """How many a rank holds, trains, and keeps the optimizer's state of."""
    stages, layers, counts = actor.pipeline_parallel, _layers(spec, actor, pp_rank), Counter[str]()
    for weight in spec.weights():
        is_last = pp_rank == stages - 1
        is_here = weight.layer in layers if weight.layer is not None else is_last
        if weight.mapping is EMBEDDING:
            is_here = pp_rank == 0 or (spec.tied and is_last)
        size = is_here * math.prod(shard_shape(weight, actor.tensor_parallel))
        split = actor.tensor_parallel
        if weight.expert is not None:
            size, split = size // actor.expert_parallel, actor.expert_parallel
        trained = size * spec.is_trained(weight)
        counts.update(held=size, trained=trained, optimized=trained * stages * split // ranks)
    return counts


def _micro_batch(job: Job, dp: int) -> tuple[int, int]:
    """The tokens of a full micro-batch, and how many of those a rank's share can fill."""
    config, sampling = job.config, job.sampling
    budget = config.actor.max_tokens_per_microbatch or device.default_microbatch_tokens()
    answer = sampling.response_limit + (sampling.max_turns - 1) * sampling.observation_limit
    groups = config.actor.mini_batch_size or config.data.batch_size
    share = groups * (job.prompts.longest + sampling.n * answer) / dp
    longest = min(job.prompts.longest + answer, sampling.total_limit)
    count = math.ceil(share / (budget * config.actor.context_parallel))
    count = max(count, config.actor.pipeline_parallel)
    return max(math.ceil(share / count), longest), count


def _working_memory(job: Job, ranks: int, pp_rank: int) -> Parts:
    spec, actor, size = job.spec, job.config.actor, job.dtype.itemsize
    tp, stages = actor.tensor_parallel, actor.pipeline_parallel
    tokens, count = _micro_batch(job, ranks // actor.ranks_per_replica)
    under_way = min(stages - pp_rank if actor.virtual_pipeline == 1 else 1.5 * stages, count)
    layers = len(_layers(spec, actor, pp_rank)) * under_way
    # What the backward pass needs of one token in one layer.
    mlp = spec.experts_per_token * (4 * spec.ffn + spec.hidden) if spec.experts else 3 * spec.ffn
    kept = 4 * spec.hidden + 3 * spec.query_width + 4 * spec.kv_width + mlp
    numbers = layers * spec.hidden + kept if actor.recompute else layers * kept
    parts: Parts = {"activations": tokens * numbers * size / (tp * actor.context_parallel)}
    table = 0 if job.config.model.lora.rank else spec.vocab * spec.hidden / tp
    if pp_rank == stages - 1:
        chunks = (device.kept_logit_chunks() + 2) * device.logits_per_chunk()
        parts["logits"] = 4 * (min(chunks, 2 * tokens * spec.vocab / tp) + table)
    if pp_rank == 0:
        parts["activations"] += size * table  # the embedding's gradient, before it is added
    return parts


def by_phase(job: Job, ranks: int, pp_rank: int, device_bytes: float) -> dict[str, Parts]:
    """For a rank of one pipeline stage, when every answer runs to its limit."""
    config, spec, size = job.config, job.spec, job.dtype.itemsize
    own = _parameters(job.actor_spec, config.actor, ranks, pp_rank)
    weights = {"weights": size * own["held"]}
    others = own["held"] * bool(config.algorithm.kl_coef and not config.model.lora.rank)
    if config.has_critic:
        critic = _parameters(spec.with_value_head(), config.actor, ranks, pp_rank)
        own, others = own + critic, others + critic["held"]
    trainer: Parts = weights | {
        "gradients": 4 * own["trained"],
        "optimizer": (8 if size == 4 else 12) * own["optimized"],
        "reference, critic": size * others,
    }
    numbers = sum(map(math.prod, spec.tensor_shapes().values()))
    numbers += spec.vocab * spec.hidden * (spec.tied and not device.is_gpu())  # a packed head
    engine_weights = {"engine": size * numbers / config.rollout.tensor_parallel}
    share = device.engine_share(job.engine_sleeps, job.trainer_offloads) * device_bytes
    cache = job.engine_arguments()["kv_cache_memory_bytes"]
    cache = cache if isinstance(cache, int) else max(share - engine_weights["engine"], 0)
    engine = engine_weights | {"KV cache": cache}

    sleeps = job.engine_sleeps and device.sleep_frees_memory()
    offloads = job.trainer_offloads and device.sleep_frees_memory()
    libraries = {"libraries": _LIBRARIES[device.is_gpu()]}
    bucket = {"bucket": 3 * size * max(device.weights_per_bucket(), spec.vocab * spec.hidden)}
    syncing = (weights if offloads else trainer) | (engine_weights if sleeps else engine)
    updating = trainer | ({} if sleeps else engine) | _working_memory(job, ranks, pp_rank)
    return {
        "weight sync": libraries | syncing | bucket,
        "rollout": libraries | ({} if offloads else trainer) | engine,
        "update": libraries | updating,
    }
