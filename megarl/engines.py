"""Starts a job's Megatron models and its vLLM engine. All ranks call these functions together.

Each library is imported only where it is started, since that takes seconds and some commands need
just one of them.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from megarl.build import Job
from megarl.config import Config
from megarl.distributed import device, installation
from megarl.models import adapters
from megarl.models.spec import ModelSpec
from megarl.rollout import arguments
from megarl.rollout.scheduler import training_rules
from megarl.rollout.worker import RolloutWorker, replica_mesh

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


def engine_sleeps(config: Config) -> bool:
    """Decide whether the engine gives up its memory while the trainer works."""
    if config.rollout.sleep is not None:
        return config.rollout.sleep
    return device.sleep_frees_memory() and not config.rollout.partial.keep_kv


def trainer_offloads(config: Config) -> bool:
    """Decide whether the trainer's models wait in host memory while the engine works."""
    if config.actor.offload is not None:
        return config.actor.offload
    return engine_sleeps(config) and device.sleep_frees_memory()


def start_trainer(job: Job, spec: ModelSpec) -> "TrainEngine":
    """Build one Megatron model at the actor's layout, and load its weights."""
    from megarl.training.engine import TrainEngine
    from megarl.training.nucleus import Truncation
    from megarl.training.parallel import start_megatron

    config = job.config
    sampling = job.prompting.sampling  # the trainer's log-probs are those of this distribution
    truncation = Truncation(sampling.top_k, sampling.top_p) if sampling.temperature else None
    temperature = sampling.temperature or 1.0
    mesh = start_megatron(job.world, config.actor, config.trainer.seed)
    settings = config.critic.over(config.actor) if spec.values else config.actor
    return TrainEngine(
        mesh, spec, settings, job.dtype, temperature, config.trainer.seed, truncation
    )


def engine_arguments(job: Job, load: EngineLoad, sleeps: bool = False) -> dict[str, Any]:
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
        offloads=trainer_offloads(config),
        replicas=max(job.world.size // config.rollout.tensor_parallel, 1),
        replays_routes=config.actor.routing_replay,
    )


def start_engine(job: Job, load: EngineLoad, from_files: bool) -> "VllmEngine":
    """Start vLLM on this rank.

    With `from_files` it reads the model's weights, and merges any `model.lora.adapter` into them.
    Otherwise it awaits a trainer's weights, and may sleep.
    """
    installation.check_vllm_build()
    from megarl.rollout.engine import VllmEngine

    rollout = job.config.rollout
    if job.world.rank % rollout.tensor_parallel == 0:
        _load_reward_models_on_gpu(job)
    sleeps = engine_sleeps(job.config) and not from_files
    settings = engine_arguments(job, load, sleeps)
    if not (from_files and job.config.model.lora.adapter):
        return VllmEngine(job.spec, settings, rollout.calculate_log_probs, from_files)
    engine = VllmEngine(job.spec, settings, rollout.calculate_log_probs, from_files=False)
    engine.load_weights(adapters.starting_policy(job.actor_spec, job.dtype))
    return engine


def make_worker(job: Job, engine: "VllmEngine") -> RolloutWorker:
    """Create the rollout worker, which drives this rank's vLLM engine in step with the others."""
    rollout = job.config.rollout
    mesh = replica_mesh(job.world, rollout.tensor_parallel)
    return RolloutWorker(mesh, engine, rollout, job.prompting.renderer.decode)


def _load_reward_models_on_gpu(job: Job) -> None:
    """Load reward models first, since vLLM sizes its KV cache by the memory that it finds free."""
    for task in job.inputs:
        settings = task.config.reward
        for split in filter(None, (task.training, task.validation)):
            if split.reward and settings.model and settings.device == "cuda":
                split.reward.start_all()
