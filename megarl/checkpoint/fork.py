"""Decides what a fork keeps of its original's checkpoint, and says so.

The result is the manifest that the fork would have saved itself, so it starts as a resume does.
With no key changed it keeps all. docs/checkpoints.md has the rules as a table.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from megarl.checkpoint.format import Manifest
from megarl.checkpoint.identity import RunIdentity, fingerprints_by_task
from megarl.checkpoint.origin import Origin
from megarl.config import Config, config_of, scrubbed_settings, task_configs, task_weights
from megarl.config.keys import flatten
from megarl.data.stream import Prompts
from megarl.tasks.task import Task
from megarl.types import CarriedGroup, StreamState, TaskProgress

if TYPE_CHECKING:
    from megarl.build import Job

# Keys that may bear on a carried group's tokens or on when it is trained, and the exceptions.
_SAMPLING_KEYS = ("rollout.", "data.", "model.vision.", "trainer.seed", "actor.routing_replay")
_HARMLESS_KEYS = (
    *("data.train_files", "data.val_files", "data.skip_rows", "rollout.val_"),
    *("rollout.tensor_parallel", "rollout.kv_cache_gb", "rollout.sleep", "rollout.cuda_graphs"),
    *("rollout.max_programs", "rollout.tool_workers", "rollout.episode_workers"),
)


@dataclass(frozen=True)
class _OriginalTask:
    """Holds what a checkpoint says of one task of the original run.

    Attributes:
        carried: the positions of its carried groups in its data stream.
        done: the positions that it passed over, since it was a fork itself.
    """

    config: Config
    fingerprint: str
    columns: dict[str, int]
    progress: TaskProgress
    carried: set[int]
    done: set[int]


class Fork:
    """Compares a job with the checkpoint that it forks from. Every rank gets the same result.

    Attributes:
        manifest: the checkpoint's, less what the fork drops.
        origin: the given one, completed by what the fork keeps and drops.
    """

    def __init__(self, job: "Job", run: RunIdentity, saved: Manifest, origin: Origin) -> None:
        self._job = job
        self._run = run
        self._saved = saved
        self._then = config_of(scrubbed_settings(saved.config))
        self._now = config_of(run.settings)
        self._configs = task_configs(self._now)
        self._originals = _original_tasks(saved, self._then, origin)
        name = self._then.algorithm.name
        self._has_like_loss = name == job.config.algorithm.name or run.can_carry(name)

        self.origin = replace(origin, kept=["weights"], notes=[], done={})
        self.manifest = replace(saved, metrics={})
        self._say("keeps the weights")
        self._say("keeps the step number, by which trainer.steps and the lr schedule count")
        self._choose_optimizer()
        self._choose_other_models()
        self._choose_state()
        self._choose_places()

    def _say(self, note: str) -> None:
        self.origin.notes.append(note)

    def _choose_optimizer(self) -> None:
        if self._has_like_loss:
            self.origin.kept.append("optimizer")
            self._say("keeps Adam's state")
            return
        # Moments of much smaller gradients would make the first updates several times too large.
        self.manifest.adam_steps = 0
        self.manifest.skipped_in_a_row = 0
        self._say(f"drops Adam's state, which is that of {self._then.algorithm.name}'s gradients")

    def _choose_other_models(self) -> None:
        needs = self._job.needs
        if needs.critic and self._saved.critic:
            self.origin.kept.append("critic")
            self._say("keeps the critic")
        elif needs.critic:
            self._say(
                "starts a new critic from model.path. To train it alone for N steps, set "
                f"critic.warmup_steps to {self._saved.step} + N"
            )
        elif self._saved.critic:
            self._say("drops the critic")
        if needs.reference and self._now.model.lora.adapter and not self._then.model.lora.adapter:
            self._say("takes a new KL reference: the model with model.lora.adapter")
        elif needs.reference:
            self._say("keeps the KL reference: the model that the original began with")

    def _choose_state(self) -> None:
        states = self._saved.states
        if len(states) not in (1, self._job.world.size):
            self.manifest.states = [{}]
            self._say(f"drops run.state, of which each of {len(states)} ranks had its own")
        elif any(states):
            self._say("keeps run.state")

    def _choose_places(self) -> None:
        """Decide where each task goes on in its data, and what becomes of the carried groups."""
        tasks = self._job.tasks
        originals = [self._original_of(task) for task in tasks]
        has_same_mix = self._has_same_mix(originals)
        change = self._sampling_change() if has_same_mix else "the tasks' data or shares"
        pool = StreamState([])
        for task, original in zip(tasks, originals, strict=True):
            progress = TaskProgress(task.name, cursor=0, trained=0)
            if original:
                progress = self._progress(task, original, restarts_groups=bool(change))
            pool.tasks.append(progress)
        if not has_same_mix:
            # A task would else be owed its new share of all the earlier steps.
            for progress in pool.tasks:
                progress.trained = 0
            self._say("counts the tasks' shares and trainer.epochs from here")
        if not change:
            pool.parts = self._saved.pool.parts
            pool.tuner = self._saved.pool.tuner
            pool.groups = self._carried_groups(tasks)
        elif self._saved.pool.groups:
            self._say(
                f"drops the tokens of {len(self._saved.pool.groups)} carried groups, for the "
                f"change of {change}. Prompts that it still has are sampled again"
            )
        self.manifest.pool = pool

    def _original_of(self, task: Task) -> _OriginalTask | None:
        """Find the original's task with the same prompts in the same order, perhaps renamed."""
        names = {each.name for each in self._job.tasks}
        candidates = [each for name, each in self._originals.items() if name not in names]
        if task.name in self._originals:
            candidates = [self._originals[task.name]]
        candidates = [each for each in candidates if self._has_same_rows(task, each)]
        order = _order_of(self._configs[task.name])
        data = f"the data of {task.name}" if self._now.tasks else "the data"
        for original in candidates:
            if _order_of(original.config) == order:
                self._say(f"keeps the place in {data}")
                return original
        reason = "order is new" if candidates else "rows are new or have changed"
        self._say(f"starts at the beginning of {data}, whose {reason}")
        return None

    def _has_same_rows(self, task: Task, original: _OriginalTask) -> bool:
        prefix = f"{task.name}: " if self._now.tasks else ""
        # Which columns have a fingerprint depends on the reward, so a missing one says nothing.
        return task.prompts.fingerprint == original.fingerprint and all(
            original.columns.get(name, checksum) == checksum
            for name, checksum in task.prompts.column_fingerprints.items()
            if self._run.is_column_read(prefix + name)
        )

    def _has_same_mix(self, originals: list[_OriginalTask | None]) -> bool:
        if originals != list(self._originals.values()):
            return False
        then = list((task_weights(self._then) or {}).values())
        now = list((task_weights(self._now) or {}).values())
        if len(originals) == 1:
            return True
        return len(then) == len(now) and all(
            math.isclose(old / sum(then), new / sum(now))
            for old, new in zip(then, now, strict=True)
        )

    def _sampling_change(self) -> str | None:
        """Name a change after which the original's carried groups are not ones of this run."""
        if not self._has_like_loss:
            return "algorithm.name"
        for task, original in zip(self._job.tasks, self._originals.values(), strict=True):
            for key in _changed_keys(original.config, self._configs[task.name]):
                if key.startswith(_SAMPLING_KEYS) and not key.startswith(_HARMLESS_KEYS):
                    return key
            columns = task.prompts.column_fingerprints.keys() ^ original.columns.keys()
            if self._saved.columns is not None and columns & {"system", "tools"}:
                return "the rows' system prompts or tools"
        return None

    def _progress(self, task: Task, original: _OriginalTask, restarts_groups: bool) -> TaskProgress:
        """Return a task's place in data that it shares with the original."""
        progress = replace(original.progress, name=task.name)
        config = self._configs[task.name]
        # An epoch has as many rows as the fork uses, also those epochs that are over.
        progress.trained += _times_met(task.prompts, original.config.data.skip_rows, original)
        progress.trained -= _times_met(task.prompts, config.data.skip_rows, original)
        progress.trained = max(progress.trained, 0)

        done = set(original.done)
        if restarts_groups:
            progress.cursor = min(original.carried, default=progress.cursor)
            done |= set(range(progress.cursor, original.progress.cursor)) - original.carried
            progress.lengths = []
        ahead = sorted(position for position in done if position >= progress.cursor)
        if ahead:
            self.origin.done[task.name] = ahead
        has_new_reward = original.config.reward != config.reward
        if progress.streaks and (restarts_groups or has_new_reward):
            progress.streaks = None
            self._say(f"drops what algorithm.skip_constant_prompts has seen of {task.prompts.key}")
        return progress

    def _carried_groups(self, tasks: Sequence[Task]) -> list[CarriedGroup]:
        carried = self._saved.pool.groups
        kept = []
        for group in carried:
            position, task = divmod(group.id, len(tasks))
            if not tasks[task].prompts.skips(position):
                kept.append(group)
        if kept:
            self._say(f"keeps {len(kept)} carried groups, and scores them again")
        if len(kept) < len(carried):
            self._say(f"drops {len(carried) - len(kept)} carried groups of data.skip_rows")
        return kept


def _original_tasks(saved: Manifest, config: Config, origin: Origin) -> dict[str, _OriginalTask]:
    configs = task_configs(config)
    fingerprints = fingerprints_by_task(saved)
    count = len(saved.pool.tasks)
    tasks = {}
    for index, progress in enumerate(saved.pool.tasks):
        name = progress.name
        carried = {group.id // count for group in saved.pool.groups if group.id % count == index}
        done = set(origin.done.get(name, ()))
        tasks[name] = _OriginalTask(configs[name], *fingerprints[name], progress, carried, done)
    return tasks


def _order_of(config: Config) -> tuple[int | None, list[float]]:
    """Return all that decides the order of a task's rows."""
    return config.trainer.seed if config.data.shuffle else None, config.data.train_weights


def _changed_keys(then: Config, now: Config) -> list[str]:
    before = flatten(then)
    return [key for key, value in flatten(now).items() if value != before[key]]


def _times_met(prompts: Prompts, rows: list[int], original: _OriginalTask) -> int:
    """Count the positions of some rows that the original has left behind for good."""
    if not rows:
        return 0
    numbers = set(rows)
    behind = (set(range(original.progress.cursor)) - original.carried) | original.done
    return sum(prompts.number(position) in numbers for position in sorted(behind))
