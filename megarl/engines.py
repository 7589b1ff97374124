"""Starts a job's Megatron models and its vLLM engine. All ranks call these functions together.

Each library is imported only where it is started, since that takes seconds and some commands need
just one of them.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from megarl.build import Job
from megarl.compat import heap
from megarl.config import Config, RolloutConfig
from megarl.distributed import device, installation
from megarl.distributed.world import World
from megarl.models import adapters
from megarl.models.spec import ModelSpec
from megarl.planning import budget, trainer_memory
from megarl.planning.shape import JobShape, engine_sleeps, models_of
from megarl.rewards.reward import Reward
from megarl.rollout import arguments
from megarl.rollout.memory import LARGEST_SHARE, GpuShare
from megarl.rollout.sampling import Sampling
from megarl.rollout.scheduler import training_rules
from megarl.rollout.worker import RolloutWorker, replica_mesh
from megarl.utils.errors import SharedUserError, UserError

if TYPE_CHECKING:
    from megarl.rollout.engine import VllmEngine
    from megarl.training.engine import TrainEngine


class EngineLoad(NamedTuple):
    """Holds the request count and sequence length that vLLM's batch and KV cache are sized for."""

    requests: int  # in flight at once, over all replicas
    longest_sequence: int  # in tokens


def load_of_tasks(job: Job) -> EngineLoad:
    """Return the most concurrent requests and the longest sequence that a job gives the engine."""
    rollout = job.config.rollout
    groups = training_rules(job.config.data.batch_size, rollout.partial).in_flight
    validating = [len(task.prompts) * task.sampling.n for task in job.validation_tasks]
    longest = max(task.longest_sequence for task in (*job.tasks, *job.validation_tasks))
    return EngineLoad(max([groups * rollout.n, *validating]), longest)


def shape_of(job: Job, ranks: int, longest_sequence: int = 0) -> JobShape:
    """Describe a loaded job by the sizes that decide its memory.

    Args:
        longest_sequence: in tokens. It is needed only if the job has no tasks that tell it.
    """
    teachers = [task.teacher for task in job.tasks if task.teacher]
    trained, frozen = models_of(job.actor_spec, job.spec, job.needs, teachers)
    longest_prompt = max((task.prompts.longest for task in job.tasks), default=1)
    if job.needs.engine:
        longest = max((task.longest_sequence for task in job.tasks), default=longest_sequence)
        prompt = min(longest_prompt, longest - 1)
    else:  # a row is a whole conversation
        longest = max(longest_prompt, 2)
        prompt = 1
    judges = job.judges.models
    return JobShape(job.config, ranks, trained, frozen, job.needs.engine, prompt, longest, judges)


def preparing_memory(job: Job) -> AbstractContextManager[None]:
    """Return a context in which a spare core touches the memory of a CPU trainer's state."""
    if device.is_gpu() or torch.get_num_threads() == 1:
        return nullcontext()
    stages = trainer_memory.estimated(shape_of(job, job.world.size))
    return heap.touching(int(min(stage.state + stage.always_on_host for stage in stages)))


def start_trainer(job: Job, spec: ModelSpec) -> "TrainEngine":
    """Build one Megatron model at the actor's layout, and load its weights."""
    return load_trainer(job.world, job.config, spec, job.prompting.sampling)


def load_trainer(
    world: World, config: Config, spec: ModelSpec, sampling: Sampling | RolloutConfig
) -> "TrainEngine":
    """Build a trainer without a job. Its log-probs are those of the distribution `sampling`."""
    from megarl.training.engine import TrainEngine
    from megarl.training.nucleus import Truncation
    from megarl.training.parallel import start_megatron

    truncation = Truncation(sampling.top_k, sampling.top_p) if sampling.temperature else None
    temperature = sampling.temperature or 1.0
    mesh = start_megatron(world, config.actor, config.trainer.seed)
    settings = config.critic.over(config.actor) if spec.values else config.actor
    dtype = device.dtype(config.model.dtype)
    return TrainEngine(mesh, spec, settings, dtype, temperature, config.trainer.seed, truncation)


def engine_arguments(
    job: Job, load: EngineLoad, sleeps: bool = False, share: GpuShare | None = None
) -> dict[str, Any]:
    """Return the keyword arguments with which vLLM is started for this job."""
    config = job.config
    timeout_s = math.ceil(config.trainer.timeout_s)
    timeouts = dict.fromkeys(
        ("distributed_timeout_seconds", "cpu_distributed_timeout_seconds"), timeout_s
    )
    return timeouts | arguments.engine_arguments(
        job.spec,
        config.rollout,
        job.dtype,
        max_length=load.longest_sequence,
        requests=load.requests,
        sleeps=sleeps,
        share=share,
        replicas=max(job.world.size // config.rollout.tensor_parallel, 1),
        replays_routes=config.actor.routing_replay,
    )


def start_engine(job: Job, load: EngineLoad, from_files: bool) -> "VllmEngine":
    """Start vLLM on this rank, after the models that the rewards need.

    With `from_files` it reads the model's weights, and merges any `model.lora.adapter` into them.
    Otherwise it awaits a trainer's weights, and may sleep.
    """
    installation.check_vllm_build()
    rollout = job.config.rollout
    if job.world.rank % rollout.tensor_parallel == 0:
        for reward in _reward_models_on_gpu(job):
            reward.start_all()  # first, since vLLM sizes its KV cache by the memory that is free
    sleeps = engine_sleeps(job.config) and not from_files
    share = None
    if device.is_gpu():
        share = _share_beside_judges(job) if from_files else share_beside_trainer(job, load)
    job.judges.start(sleeps)
    settings = engine_arguments(job, load, sleeps, share)
    if job.spec.implementation == "megatron":
        return _start_vllm(job, settings, rollout.calculate_log_probs, from_files)
    with _refusing_unfit_model(job.spec, settings):
        with_log_probs = rollout.calculate_log_probs or not from_files  # for the self-proof
        engine = _start_vllm(job, settings, with_log_probs, from_files)
        if not from_files:
            engine.load_placeholders()
        engine.rehearse()
    return engine


def _start_vllm(
    job: Job, settings: dict[str, Any], with_log_probs: bool, from_files: bool
) -> "VllmEngine":
    from megarl.rollout.engine import VllmEngine

    if not (from_files and job.config.model.lora.adapter):
        return VllmEngine(job.spec, settings, with_log_probs, from_files)
    engine = VllmEngine(job.spec, settings, with_log_probs, from_files=False)
    engine.load_weights(adapters.starting_policy(job.actor_spec, job.dtype))
    return engine


@contextmanager
def _refusing_unfit_model(spec: ModelSpec, settings: dict[str, Any]) -> Iterator[None]:
    """This context manager says so if vLLM cannot run or update a model without a family's file."""
    try:
        yield
    except Exception as error:  # its models and kernels raise many kinds
        cause = error.__cause__ or error
        if isinstance(error, UserError) and (cause is error or "memory" in str(cause)):
            raise  # its own advice is the right one
        reason = " ".join(str(cause).partition("Supported architectures:")[0].split())
        raise UserError(
            f"model.path: vLLM cannot run this {spec.family.model_type} model in "
            f"{str(settings['dtype']).removeprefix('torch.')} on this device, or cannot update its "
            f"weights ({type(cause).__name__}: {reason}). See docs/fallback.md."
        ) from error


def make_worker(job: Job, engine: "VllmEngine") -> RolloutWorker:
    """Create the rollout worker, which drives this rank's vLLM engine in step with the others."""
    rollout = job.config.rollout
    mesh = replica_mesh(job.world, rollout.tensor_parallel)
    return RolloutWorker(mesh, engine, rollout, job.prompting.renderer.decode)


def share_beside_trainer(job: Job, load: EngineLoad) -> GpuShare:
    """Return the engine's share of each GPU, and refuse a layout that leaves it too little."""
    shape = shape_of(job, job.world.size, load.longest_sequence)
    gpu_bytes = min(job.world.all_gather(device.describe()[1])) * device.GIB
    stages = trainer_memory.estimated(shape)
    taken = device.used_bytes_outside_torch() if _reward_models_on_gpu(job) else 0
    share = budget.engine_share(shape, stages, gpu_bytes, max(job.world.all_gather(taken)))
    rollout = job.config.rollout
    is_sized_by_user = rollout.kv_cache_gb or "gpu_memory_utilization" in rollout.engine_kwargs
    if not is_sized_by_user and share.fraction * gpu_bytes <= shape.engine_sizes.weights:
        beside = " beside reward.judge" if shape.judges else ""
        raise SharedUserError(
            f"the engine's weights take {shape.engine_sizes.weights / device.GIB:.0f} GiB of each "
            f"GPU, and it can have only {max(share.fraction, 0) * gpu_bytes / device.GIB:.0f}"
            f"{beside}. Raise rollout.tensor_parallel, or let `megarl plan` find a layout that "
            "fits."
        )
    return share


def _share_beside_judges(job: Job) -> GpuShare:
    """Return the engine's share of each GPU in a job without a trainer."""
    gpu_bytes = min(job.world.all_gather(device.describe()[1])) * device.GIB
    engine_ranks = job.config.rollout.tensor_parallel
    judges = sum(budget.judges_memory(job.judges.models, engine_ranks, gpu_bytes))
    if judges >= LARGEST_SHARE * gpu_bytes:
        raise SharedUserError(
            f"reward.judge takes {judges / device.GIB:.0f} GiB of each GPU, which leaves the "
            "engine no room. Raise rollout.tensor_parallel, over whose GPUs a judge is split."
        )
    return GpuShare(LARGEST_SHARE - judges / gpu_bytes, gpu_bytes)


def _reward_models_on_gpu(job: Job) -> list[Reward]:
    rewards = []
    for task in job.inputs:
        settings = task.config.reward
        if settings.model and settings.device == "cuda":
            rewards += task.rewards
    return rewards
