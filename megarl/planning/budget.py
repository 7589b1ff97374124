"""Divides a device's memory between trainer, engine and judges, in each phase of a step."""

from collections.abc import Sequence
from dataclasses import dataclass

from megarl.distributed import device
from megarl.judge.model import JudgeMemory, JudgeModel
from megarl.planning.shape import JobShape, engine_sleeps, trainer_offloads
from megarl.planning.trainer_memory import TrainerMemory
from megarl.rollout.memory import LARGEST_SHARE, WORKING_BYTES, GpuShare

Parts = dict[str, float]  # bytes, by what they hold
_LIBRARIES_ON_CPU = 1.5 * device.GIB  # Python, torch, vLLM, Megatron and the reward workers
_LIBRARIES_ON_GPU = 5 * device.GIB  # assumed, for CUDA, NCCL and a sleeping engine
_SPARE_ACTIVATIONS = 0.1  # on a GPU, for fragmentation and for uneven loads of the experts
_PINNED_ROUNDING = 2  # at worst: torch rounds each of a sleeping judge's blocks up to a power of 2


def judges_memory(
    judges: Sequence[JudgeModel], engine_ranks: int, device_bytes: float
) -> JudgeMemory:
    """Add up what an engine replica's judges take of its fullest device."""
    memories = [judge.memory(engine_ranks, device_bytes) for judge in judges]
    return JudgeMemory(*map(sum, zip(JudgeMemory(0, 0, 0, 0), *memories, strict=True)))


def engine_share(
    job: JobShape, stages: list[TrainerMemory], gpu_bytes: float, taken: float = 0
) -> GpuShare:
    """Give the engine what the trainer and any judges leave of a GPU, while they are on it too.

    Args:
        taken: the bytes that are known to be in use outside torch, as by a reward model's process.
    """
    trainers = [0.0]
    for stage in stages:
        if not trainer_offloads(job.config):
            trainers.append(stage.resident)
        if not engine_sleeps(job.config):
            trainers.append(stage.peak + _SPARE_ACTIVATIONS * stage.working)
            trainers.append(stage.resident + _bucket_bytes(job))
    left = gpu_bytes - _LIBRARIES_ON_GPU - taken - max(trainers)
    judges = sum(judges_memory(job.judges, job.config.rollout.tensor_parallel, gpu_bytes))
    return GpuShare(min(left / gpu_bytes, LARGEST_SHARE) - judges / gpu_bytes, gpu_bytes)


@dataclass(frozen=True)
class Budget:
    """Holds what a job needs of each rank's device and of the host.

    Attributes:
        stages: the trainer's memory on a rank of each pipeline stage.
        cache: the bytes of a rank's KV cache. On a GPU it is what the engine's share leaves.
    """

    job: JobShape
    stages: list[TrainerMemory]
    cache: float
    device_bytes: float

    @property
    def trainer_peak(self) -> float:
        return max(stage.peak for stage in self.stages)

    @property
    def pinned(self) -> float:
        """Return the most pinned host memory that a rank needs."""
        offloads = trainer_offloads(self.job.config) and self.job.has_engine
        trainer = max(s.always_on_host + (s.offloaded if offloads else 0) for s in self.stages)
        sleeps = engine_sleeps(self.job.config)
        return trainer + (_PINNED_ROUNDING * self.judges.weights if sleeps else 0)

    @property
    def judges(self) -> JudgeMemory:
        """Return the judges' bytes on a rank's device. On a CPU a replica's ranks share them."""
        engine_ranks = self.job.config.rollout.tensor_parallel
        memory = judges_memory(self.job.judges, engine_ranks, self.device_bytes)
        sharers = 1 if device.is_gpu() else engine_ranks
        return JudgeMemory(*(size / sharers for size in memory))

    @property
    def holds_a_sequence(self) -> bool:
        """Say whether the KV cache, if there is one, has room for the longest sequence."""
        job = self.job
        return not job.has_engine or self.cache >= job.engine_sizes.sequence(job.longest)

    @property
    def fits(self) -> bool:
        peak = max(self.peak_of(stage) for stage in self.stages)
        return self.holds_a_sequence and round(peak) <= self.device_bytes

    def peak_of(self, stage: TrainerMemory) -> float:
        """Return the most that the device of a rank of one pipeline stage holds in any phase."""
        return max(sum(parts.values()) for parts in self.phases(stage).values())

    def phases(self, stage: TrainerMemory) -> dict[str, Parts]:
        """List what the device of a rank of one pipeline stage holds in each phase of a step."""
        job = self.job
        is_gpu = device.is_gpu()
        libraries: Parts = {"libraries": _LIBRARIES_ON_GPU if is_gpu else _LIBRARIES_ON_CPU}
        weights: Parts = {"weights": stage.weights}
        state = stage.state if is_gpu else stage.state + stage.always_on_host
        trainer = weights | {"gradients, optimizer and other models": state}
        updating = libraries | trainer | {"activations": stage.working}
        if is_gpu:
            updating["spare"] = _SPARE_ACTIVATIONS * stage.working
        if not job.has_engine:
            return {"update": updating}

        engine_weights: Parts = {"engine's weights": job.engine_sizes.weights}
        engine = engine_weights | {"KV cache": max(self.cache, 0)}
        if is_gpu:
            engine["engine's activations"] = WORKING_BYTES
        judge = self.judges
        libraries["judge's libraries"] = judge.libraries
        engine["judge's weights"] = judge.weights
        engine["judge's KV cache and activations"] = judge.cache + judge.activations
        sleeps = engine_sleeps(job.config) and device.sleep_frees_memory()
        offloads = trainer_offloads(job.config) and device.sleep_frees_memory()
        syncing = (weights if offloads else trainer) | (engine_weights if sleeps else engine)
        return {
            "weight sync": libraries | syncing | {"bucket": _bucket_bytes(job)},
            "rollout": libraries | ({} if offloads else trainer) | engine,
            "update": libraries | updating | ({} if sleeps else engine),
        }


def budget_of(job: JobShape, stages: list[TrainerMemory], device_bytes: float) -> Budget:
    """Size the KV cache beside a trainer of the given size, as the job does when it starts."""
    if not job.has_engine:
        return Budget(job, stages, 0, device_bytes)
    sizes = job.engine_sizes
    cache: float | None = sizes.fixed_cache(job.longest, job.requests)
    if cache is None:
        share = engine_share(job, stages, device_bytes)
        given = job.config.rollout.engine_kwargs.get("gpu_memory_utilization")
        cache = sizes.cache_in(share._replace(fraction=given or share.fraction))
    return Budget(job, stages, cache, device_bytes)


def _bucket_bytes(job: JobShape) -> float:
    """Estimate the weight sync's buffers: a bucket as it is gathered, joined and loaded."""
    largest = max(device.weights_per_bucket(), job.actor.vocab * job.actor.widest_embedding)
    return 3 * job.dtype.itemsize * largest
