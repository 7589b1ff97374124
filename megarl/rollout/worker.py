"""Runs one rollout on all engine replicas, and gathers what every rank must know of it."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from megarl.config import RolloutConfig
from megarl.distributed import device
from megarl.distributed.mesh import Local, Mesh, MeshCoordinate, one_to_all
from megarl.distributed.world import World
from megarl.rollout.admission import Admission
from megarl.rollout.caution import CPU_PREFILL_COST, GPU_PREFILL_COST
from megarl.rollout.cost_model import Cost, mean_cost
from megarl.rollout.kv_cache import CacheSize, CacheUse, cache_metrics
from megarl.rollout.loop import Outcome, lead
from megarl.rollout.replica import Command, Engine, Replica
from megarl.rollout.runner import EpisodeRunner
from megarl.rollout.scheduler import SchedulerRules
from megarl.rollout.scores import failures_metric
from megarl.rollout.stop_strings import Decode
from megarl.rollout.survival import LengthHistory, remember
from megarl.rollout.task_scheduler import TaskScheduler
from megarl.tasks.task import Task
from megarl.types import DEFAULT_TASK, EpisodeSummary, Group, Metrics, Rollout


def never() -> bool:
    return False


@functools.cache  # each mesh holds process groups, whose threads and sockets never end
def replica_mesh(world: World, tensor_parallel: int) -> Mesh:
    """Return the device mesh of engine replicas, each of `tensor_parallel` consecutive ranks.

    A replica is one DP rank, and its first rank, the leader, returns its data.
    """
    replica, place = divmod(world.rank, tensor_parallel)
    return Mesh(world, MeshCoordinate(replica, is_collector=place == 0))


@dataclass
class _ReplicaResult:
    summaries: list[EpisodeSummary] = field(default_factory=list)
    groups: Local[list[Group]] = field(default_factory=Local)
    counts: Counter[str] = field(default_factory=Counter)
    reward_s: float = 0.0
    score_total: float = 0.0
    dropped: dict[int, list[int]] = field(default_factory=dict)
    cost: Cost | None = None
    cache_size: CacheSize = field(default_factory=CacheSize)
    cache_use: CacheUse = field(default_factory=CacheUse)
    halted: bool = False


class RolloutWorker:
    """Drives the engines of all replicas through a rollout. It needs no trainer.

    All ranks call each method together. A `wants_halt` is asked between engine steps whether the
    job should end before the batch is full.
    """

    def __init__(self, mesh: Mesh, engine: Engine, config: RolloutConfig, decode: Decode) -> None:
        self.mesh = mesh
        self.replica = Replica(engine, mesh, decode)
        self.lockstep = config.deterministic
        self.prefill_cost = GPU_PREFILL_COST if device.is_gpu() else CPU_PREFILL_COST
        self._keeps_kv = config.partial.keep_kv
        self._has_logprobs = config.calculate_log_probs
        self._decode = decode
        self._last_runner: EpisodeRunner | None = None
        self._history: LengthHistory = {}  # of `sample`

    def replace_engine(self, engine: Engine) -> None:
        """Switch to a new vLLM engine, which will prefill partial rollout's episodes again."""
        if self._last_runner:
            self._last_runner.take_cancelled()
            self._last_runner.release()
        self.replica = Replica(engine, self.mesh, self._decode)

    def clear_cache(self) -> None:
        """Abort the requests that partial rollout left in vLLM, and empty its prefix cache."""
        if not self.mesh.coordinate.is_collector:
            self.replica.follow()
            return
        self._abort_kept_requests()
        self.replica.command(Command(clear_cache=True, stop=True))

    def sample(
        self, task: Task, positions: range, version: int, wants_halt: Callable[[], bool] = never
    ) -> Rollout | None:
        """Sample complete episodes for a task's prompts at the given positions, with no carry-over.

        The result is None if `wants_halt` came first.
        """
        count = len(positions)
        in_flight = count
        most_open = task.environment.most_open_episodes
        if most_open:
            in_flight = min(count, math.ceil(most_open / task.sampling.n) * self.mesh.dp_size)
        rules = SchedulerRules(count, in_flight, refills=count)
        scheduler = TaskScheduler(rules, self.mesh.dp_size, start=positions.start)
        history = {} if self.lockstep else self._history  # no checkpoint has it
        return self.run(scheduler, EpisodeRunner([task]), history, version, wants_halt)

    def run(
        self,
        scheduler: TaskScheduler,
        runner: EpisodeRunner,
        history: LengthHistory,
        version: int,
        wants_halt: Callable[[], bool] = never,
        keep: bool = False,
    ) -> Rollout | None:
        """Generate until the scheduler can fill a batch, or return None if `wants_halt` came first.

        Args:
            history: the lengths by which requests are admitted. This rollout's are added to it.
            keep: unfinished requests stay in the engine with their KV cache.
        """
        results = self._run_replica(scheduler, runner, history, version, wants_halt, keep)
        if results[0].halted:
            return None
        summaries = [summary for result in results for summary in result.summaries]
        dropped = [item for result in results for item in result.dropped.items()]
        cache_size = min(result.cache_size for result in results)
        metrics = _metrics(results, runner, scheduler.rules)
        metrics |= cache_metrics(cache_size, [result.cache_use for result in results])
        rollout = Rollout(
            version,
            sorted(summaries, key=lambda summary: summary.id),
            groups=results[self.mesh.coordinate.dp_rank].groups.value or [],
            has_logprobs=self._has_logprobs,
            metrics=metrics,
            engine_cost=mean_cost(result.cost for result in results),
            engine_cache=cache_size if math.isfinite(cache_size.tokens) else (),
            dropped=dict(sorted(dropped)),
            skipped=results[0].counts["skipped"],
            dropped_outlines=runner.dropped,
        )
        _remember_lengths(history, rollout, runner.tasks)
        return rollout

    @one_to_all
    def _run_replica(
        self,
        scheduler: TaskScheduler,
        runner: EpisodeRunner,
        history: LengthHistory,
        version: int,
        wants_halt: Callable[[], bool],
        keep: bool,
    ) -> _ReplicaResult | None:
        if not self.mesh.coordinate.is_collector:
            self.replica.follow()
            return None
        if self._last_runner is not runner:
            self._abort_kept_requests()
        self._last_runner = runner
        earlier_reward_s = _reward_seconds(runner.tasks)
        engine = self.replica.engine
        engine.cache_use.take()  # what came before is not this rollout's
        admission = Admission(runner, self.replica, history, self.prefill_cost)
        outcome = lead(
            scheduler, runner, self.replica, version, self.lockstep, wants_halt, admission
        )

        # A request that is queued or preempted has no KV cache to keep, and starts on a fresh one.
        kept = self.replica.running() if keep else set()
        cancel = runner.take_cancelled()
        abort = runner.release(kept)
        self.replica.command(Command(cancel, abort, clear_cache=not self._keeps_kv, stop=True))
        if self.mesh.coordinate.dp_rank == 0:
            runner.warn_of_failures()
        if not outcome.is_full:
            return _ReplicaResult(halted=True)
        result = self._take_batch(scheduler, runner, outcome, version)
        result.reward_s = _reward_seconds(runner.tasks) - earlier_reward_s
        result.cache_size = engine.cache_size
        result.cache_use = engine.cache_use.take()
        result.cache_use.recomputed_tokens += runner.counts["earlier_turns"]
        return result

    def _abort_kept_requests(self) -> None:
        """End the requests that an earlier rollout left in the engine, or they would decode on."""
        if self._last_runner:
            cancel = self._last_runner.take_cancelled()
            self.replica.command(Command(cancel, abort=self._last_runner.release()))

    def _take_batch(
        self, scheduler: TaskScheduler, runner: EpisodeRunner, outcome: Outcome, version: int
    ) -> _ReplicaResult:
        groups = [runner.groups.pop(id) for id in scheduler.take_batch() if id in runner.groups]
        rank = self.mesh.world.rank
        summaries = []
        for group in groups:
            for index, episode in enumerate(group.episodes):
                id = (group.id, index)
                summaries.append(EpisodeSummary.of(id, episode, rank, version, group.task))
                for sequence in episode.sequences:
                    sequence.episode_id = id
        counts = runner.counts + Counter(carried=len(runner.groups), scored=len(runner.scores))
        if self.mesh.coordinate.dp_rank == 0:  # every leader knows the whole numbers
            counts["dropped"] = sum(task.dropped_this_step for task in scheduler.tasks)
            counts["skipped"] = sum(task.skipped_this_step for task in scheduler.tasks)
        return _ReplicaResult(
            summaries,
            Local(groups),
            counts,
            score_total=math.fsum(runner.scores),
            dropped=outcome.dropped,
            cost=self.replica.meter.cost(),
        )


def _remember_lengths(history: LengthHistory, rollout: Rollout, tasks: list[Task]) -> None:
    for index, task in enumerate(tasks):
        lengths = [summary.sampled for summary in rollout.summaries if summary.task == task.name]
        for group, (_, *answers) in rollout.dropped.items():
            if group % len(tasks) == index:
                lengths += answers
        remember(history, task.name, lengths)


def _reward_seconds(tasks: list[Task]) -> float:
    return sum(task.reward.seconds for task in tasks if task.reward)


def _counted(tasks: list[Task]) -> list[str]:
    """Return the names of the counters that the tasks and environments report as metrics."""
    names = [name for task in tasks for name in task.environment.counted]
    named_tasks = [task for task in tasks if task.name != DEFAULT_TASK]
    return names + [failures_metric(task) for task in named_tasks if task.is_scored]


def _metrics(
    results: list[_ReplicaResult], runner: EpisodeRunner, rules: SchedulerRules
) -> Metrics:
    counts = sum((result.counts for result in results), Counter[str]())
    metrics: Metrics = {
        "partial/carried_groups": counts["carried"],
        "partial/reprefill_tokens": counts["reprefill"],
        "engine/moved_groups": counts["moved"],
    }
    if any(task.reward for task in runner.tasks):
        metrics["timing_s/reward"] = max(result.reward_s for result in results)
        metrics["reward/failures"] = counts["failures"]
    if any(task.is_scored for task in runner.tasks):
        metrics["filter/dropped_groups"] = counts["dropped"]
    metrics |= {name: counts[name] for name in _counted(runner.tasks)}
    if rules.max_dropped is not None:
        dropped = (lengths for result in results for lengths in result.dropped.values())
        metrics["filter/dropped_tokens"] = sum(sum(lengths[1:]) for lengths in dropped)
        if counts["scored"]:
            total = sum(result.score_total for result in results)
            metrics["filter/score_before_filter"] = total / counts["scored"]
    return metrics
