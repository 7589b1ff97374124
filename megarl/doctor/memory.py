"""Estimates a rank's memory in each phase, from the model's shape and the config alone."""

import math

from megarl.dist import device
from megarl.job import Job
from megarl.models.families import EMBEDDING
from megarl.models.sharding import shard_shape
from megarl.models.spec import ModelSpec

Parts = dict[str, float]  # bytes, by what they hold
# Python, torch, vLLM and Megatron on CPU; the CUDA context and NCCL's buffers on GPU.
_LIBRARIES = {False: 1.0 * device.GIB, True: 2.0 * device.GIB}


def _parameters(spec: ModelSpec, tp: int, stages: int = 1, stage: int = 0) -> int:
    sizes = spec.stage_sizes(stages)
    layers = range(sum(sizes[:stage]), sum(sizes[: stage + 1]))
    ends = {0: [EMBEDDING], stages - 1: [w.link for w in spec.weights() if w.layer is None][1:]}
    if stages == 1 or spec.tied:
        ends[stages - 1].append(EMBEDDING)
    mine = [w for w in spec.weights() if w.layer in layers or w.link in ends.get(stage, ())]
    return sum(math.prod(shard_shape(weight, tp)) for weight in mine)


def _micro_batch(job: Job, dp: int) -> tuple[int, int]:
    """The tokens of a full micro-batch, and how many of those a rank's share can fill."""
    config, sampling = job.config, job.sampling
    budget = config.actor.max_tokens_per_microbatch or device.default_microbatch_tokens()
    answer = sampling.response_limit + (sampling.max_turns - 1) * sampling.observation_limit
    groups = config.actor.mini_batch_size or config.data.batch_size
    share = groups * (job.prompts.longest + sampling.n * answer) / dp
    longest = min(job.prompts.longest + answer, sampling.total_limit)
    count = max(math.ceil(share / budget), config.actor.pipeline_parallel)
    return max(math.ceil(share / count), longest), count


def _working_memory(job: Job, dp: int, stage: int) -> Parts:
    spec, actor, size = job.spec, job.config.actor, job.dtype.itemsize
    tp, stages = actor.tensor_parallel, actor.pipeline_parallel
    tokens, count = _micro_batch(job, dp)
    layers = spec.stage_sizes(stages)[stage] * min(stages - stage, count)  # under way at once
    # What the backward pass needs of one token in one layer.
    kept = 4 * spec.hidden + 3 * spec.query_width + 4 * spec.kv_width + 3 * spec.ffn
    numbers = layers * spec.hidden + kept if actor.recompute else layers * kept
    parts: Parts = {"activations": tokens * numbers * size / tp}
    table = spec.vocab * spec.hidden / tp
    if stage == stages - 1:
        chunks = (device.kept_logit_chunks() + 2) * device.logits_per_chunk()
        parts["logits"] = 4 * (min(chunks, 2 * tokens * spec.vocab / tp) + table)
    if stage == 0:
        parts["activations"] += size * table  # the embedding's gradient, before it is added
    return parts


def by_phase(job: Job, ranks: int, stage: int, device_bytes: float) -> dict[str, Parts]:
    """For a rank of one pipeline stage, when every answer runs to its limit."""
    config, spec, size = job.config, job.spec, job.dtype.itemsize
    tp, stages = config.actor.tensor_parallel, config.actor.pipeline_parallel
    dp, own = ranks // (tp * stages), _parameters(spec, tp, stages, stage)
    critic = _parameters(spec.with_value_head(), tp, stages, stage) * config.has_critic
    weights = {"weights": size * own}
    trainer = weights | {
        "gradients": 4 * (own + critic),
        "optimizer": (8 if size == 4 else 12) * (own + critic) / dp,
        "reference, critic": size * (own * bool(config.algorithm.kl_coef) + critic),
    }
    engine_tp = config.rollout.tensor_parallel
    packed_head = spec.vocab * spec.hidden / engine_tp * (spec.tied and not device.is_gpu())
    engine_weights = {"engine": size * (_parameters(spec, engine_tp) + packed_head)}
    share = device.engine_share(job.engine_sleeps, job.trainer_offloads) * device_bytes
    cache = job.engine_arguments()["kv_cache_memory_bytes"]
    cache = cache if isinstance(cache, int) else max(share - engine_weights["engine"], 0)
    engine = engine_weights | {"KV cache": cache}

    sleeps = job.engine_sleeps and device.sleep_frees_memory()
    offloads = job.trainer_offloads and device.sleep_frees_memory()
    libraries = {"libraries": _LIBRARIES[device.is_gpu()]}
    bucket = {"bucket": 3 * size * max(device.weights_per_bucket(), spec.vocab * spec.hidden)}
    return {
        "weight sync": libraries
        | (weights if offloads else trainer)
        | (engine_weights if sleeps else engine)
        | bucket,
        "rollout": libraries | ({} if offloads else trainer) | engine,
        "update": libraries
        | trainer
        | ({} if sleeps else engine)
        | _working_memory(job, dp, stage),
    }
