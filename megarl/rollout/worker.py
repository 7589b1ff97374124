"""Rollout as a worker on its own mesh. It needs no trainer."""

import math
import pickle
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from megarl.config import Config
from megarl.data.prompts import Prompts
from megarl.distributed.mesh import Local, Mesh, MeshCoordinate, one_to_all
from megarl.distributed.world import World
from megarl.rollout.episodes import EpisodeRunner, Task
from megarl.rollout.loop import lead
from megarl.rollout.replica import Command, Engine, Replica
from megarl.rollout.sampling import Sampling
from megarl.rollout.scheduler import RolloutScheduler, SchedulerRules
from megarl.rollout.status_sync import GroupStatusSync
from megarl.types import FIELD_DTYPES, EpisodeSummary, Key, Rollout, Sample


def replica_mesh(world: World, replica_ranks: list[int]) -> Mesh:
    leader = replica_ranks[0]
    return Mesh(
        world, MeshCoordinate(leader // len(replica_ranks), is_collector=world.rank == leader)
    )


def training_rules(config: Config) -> SchedulerRules:
    batch, partial, algorithm = config.data.batch_size, config.rollout.partial, config.algorithm
    max_age = 0 if partial.mode == "none" else partial.max_age
    # A refill keeps the engine full, but whatever is unfinished at the stop costs a new prefill
    # unless its cache is kept. Under a budget, refills would leave a step without a bound.
    refills = 0 if partial.mode == "budget" else batch if partial.keep_kv else batch // 4
    return SchedulerRules(
        batch,
        # Rounded first, since 1.1 x 10 is a little over 11 in floating point.
        in_flight=math.ceil(round(partial.oversample * batch, 6)) if max_age else batch,
        max_age=max_age,
        refills=refills,
        budgeted=partial.mode == "budget" and max_age > 0,
        max_dropped=algorithm.max_dropped_batches * batch if algorithm.filter_groups else None,
    )


@dataclass
class _Share:
    """One replica's part of a rollout."""

    summaries: list[EpisodeSummary] = field(default_factory=list)
    samples: Local[dict[Key, Sample]] = field(default_factory=Local)
    counts: Counter[str] = field(default_factory=Counter)
    reward_s: float = 0.0
    score_total: float = 0.0
    halted: bool = False


class RolloutWorker:
    def __init__(
        self,
        mesh: Mesh,
        engine: Engine,
        config: Config,
        prompts: Prompts,
        task: Task,
        sampling: Sampling,
    ) -> None:
        self.mesh, self.config = mesh, config
        self.wants_halt: Callable[[], bool] = lambda: False
        self.replica = Replica(engine, mesh)
        self.pool = RolloutScheduler(training_rules(config), mesh.dp_size)
        budget = math.ceil(sampling.response_limit / (self.pool.rules.max_age + 1))
        self._plain = sampling
        sampling = replace(
            sampling,
            step_budget=budget if self.pool.rules.budgeted else None,
            keep_kv=config.rollout.partial.keep_kv,
            filter_groups=config.algorithm.filter_groups,
        )
        self.episodes = EpisodeRunner(prompts, task, sampling)

    def generate(self, version: int) -> Rollout | None:
        """The next training batch, or None if the run was asked to end before it was full."""
        # Going back would run finished tool calls again.
        repeats = self.config.rollout.deterministic and not self.config.has_environment
        before = pickle.dumps((self.pool, self.episodes.groups)) if repeats else None
        experience = self._join(self._run(self.pool, self.episodes, version), version)
        if experience is None and before:
            # The clock chose this moment. From the step's start the same tokens will come again.
            self.pool, self.episodes.groups = pickle.loads(before)
        return experience

    def sample(
        self, prompts: Prompts, positions: range, version: int, n: int, temperature: float
    ) -> Rollout | None:
        """Whole, scored answers to the prompts at these positions."""
        pool = RolloutScheduler(
            SchedulerRules(len(positions), len(positions)), self.mesh.dp_size, positions.start
        )
        sampling = replace(self._plain, n=n, temperature=temperature)
        episodes = EpisodeRunner(prompts, self.episodes.task, sampling)
        return self._join(self._run(pool, episodes, version), version)

    @one_to_all
    def _run(self, pool: RolloutScheduler, episodes: EpisodeRunner, version: int) -> _Share | None:
        if not self.mesh.coordinate.is_collector:
            self.replica.follow()
            return None
        if episodes is not self.episodes:  # kept requests would decode along with these
            self.replica.command(Command(abort=self.episodes.release()))
        reward_s, lockstep = episodes.task.scorer.seconds, self.config.rollout.deterministic
        ballot = GroupStatusSync(self.mesh.collectors)
        is_full = lead(pool, episodes, self.replica, ballot, version, lockstep, self.wants_halt)
        sampling = episodes.sampling
        keeps_requests = sampling.keep_kv and sampling.step_budget is None
        abort = () if keeps_requests else episodes.release()
        clear_cache = not self.episodes.sampling.keep_kv
        self.replica.command(Command(abort, clear_cache, stop=True))
        if self.mesh.coordinate.dp_rank == 0:
            for workers in episodes.task.workers:
                workers.failure_rate.warn_once()
        if not is_full:
            return _Share(halted=True)

        groups = [episodes.groups.pop(i) for i in pool.take_batch() if i in episodes.groups]
        samples = {(g.id, i): sample for g in groups for i, sample in enumerate(g.samples)}
        rank = self.mesh.world.rank
        summaries = [
            EpisodeSummary.of(key, sample, rank, version) for key, sample in samples.items()
        ]
        counts = episodes.counts + Counter(
            carried=len(episodes.groups), scored=len(episodes.scores)
        )
        if self.mesh.coordinate.dp_rank == 0:  # every leader knows the whole number
            counts["dropped"] = pool.dropped_this_step
        reward_s = episodes.task.scorer.seconds - reward_s
        return _Share(summaries, Local(samples), counts, reward_s, math.fsum(episodes.scores))

    def _join(self, shares: list[_Share], version: int) -> Rollout | None:
        if shares[0].halted:
            return None
        counts = sum((share.counts for share in shares), Counter[str]())
        metrics = {
            "timing_s/reward": max(share.reward_s for share in shares),
            "reward/failures": counts["failures"],
            "filter/dropped_groups": counts["dropped"],
            "partial/carried_groups": counts["carried"],
            "partial/reprefill_tokens": counts["reprefill"],
        }
        if self.config.has_environment:
            metrics |= {f"tools/{name}": counts[f"tool_{name}"] for name in ("errors", "failures")}
        if self.config.algorithm.filter_groups and counts["scored"]:
            total = sum(share.score_total for share in shares)
            metrics["filter/score_before_filter"] = total / counts["scored"]
        with_log_probs = self.config.rollout.calculate_log_probs
        return Rollout(
            version,
            sorted((s for share in shares for s in share.summaries), key=lambda s: s.key),
            held=shares[self.mesh.coordinate.dp_rank].samples.value or {},
            fields=tuple(name for name in FIELD_DTYPES if with_log_probs or name != "logprobs"),
            metrics=metrics,
            engine_cost=self.replica.meter.cost(),
        )
