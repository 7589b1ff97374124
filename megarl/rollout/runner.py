"""Takes each episode on an engine replica from its prompt to its score.

An episode is played by its task's environment (envs/base.py), with the turns that turn_server.py
gets from the engine. Then the task's reward scores it (scores.py), and the whole group is graded.
"""

import concurrent.futures
import contextlib
import functools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from queue import Empty, SimpleQueue

from megarl.envs.play import RESTARTED
from megarl.rollout.replica import Delta
from megarl.rollout.running import RunningEpisode
from megarl.rollout.scheduler import Event, State
from megarl.rollout.scores import Scoring
from megarl.rollout.task_rows import TaskRow, TaskRows
from megarl.rollout.turn_server import TurnServer
from megarl.rollout.waiting_line import WaitingLine
from megarl.tasks.task import Task
from megarl.types import NOT_SAMPLED, EpisodeId, EpisodeOutline, Group

_TICK_S = 0.1  # between two looks at the clocks of idle episodes


class EpisodeRunner:
    """A runner holds the groups in flight on one engine replica. The rollout loop drives it.

    `TaskRows` says which prompt a group answers, and `TurnServer` describes the other arguments.

    Attributes:
        counts: this step's metrics by name.
        dropped: the episodes of the groups that dynamic sampling has dropped in this step.
    """

    def __init__(self, tasks: Sequence[Task], budget_steps: int = 0, keep_kv: bool = False) -> None:
        self.tasks = list(tasks)
        self.groups: dict[int, Group] = {}
        self.counts: Counter[str] = Counter()
        self.dropped: list[EpisodeOutline] = []
        self._rows = TaskRows(tasks, self.counts)
        self.turns = TurnServer(self.counts, budget_steps, keep_kv)
        self._running: dict[EpisodeId, RunningEpisode] = {}
        self._lines = {
            task.name: WaitingLine(task.environment.most_running_episodes, self._running)
            for task in tasks
            if task.environment.most_running_episodes
        }
        self._with_workers: dict[EpisodeId, RunningEpisode] = {}  # those that await users' code
        self._arrived: SimpleQueue[EpisodeId] = SimpleQueue()  # episodes to act on, from any thread
        self.scoring = Scoring(self._arrived.put)
        self._active: dict[int, bool] = {}  # unreported groups, and whether the budget caps them
        self._events: list[Event] = []
        self._lengths: defaultdict[str, list[int]] = defaultdict(list)
        self._restarted = 0
        self._ticked = time.monotonic()

    # What the step loop calls.

    def begin(self, version: int, episodes_per_step: dict[str, int]) -> None:
        """Begin a rollout, whose sampled tokens will be tagged with the given policy version.

        Args:
            episodes_per_step: how many episodes each task has in a step on this replica.
        """
        self.turns.version = version
        for task, tally in zip(self.tasks, self._rows.tallies, strict=True):
            tally.episodes_per_step = episodes_per_step[task.name]
        # A group that finished too late for the last rollout is reported again when it is started.
        self._events = []
        self._active = {}
        self.scoring.given = []
        self.dropped = []
        self._lengths.clear()
        self.counts.clear()
        self.counts[RESTARTED] = self._restarted
        self._restarted = 0
        self._ticked = time.monotonic()

    def start(self, group_id: int, capped: bool) -> None:
        """Start a group's episodes, or resume those that partial rollout has carried over.

        With `capped` they pause at the step's token budget.
        """
        source = self._rows.read(group_id)
        if group_id not in self.groups:
            self.groups[group_id] = Group(group_id, source.new_episodes())
        group = self.groups[group_id]
        source.describe(group)
        self._active[group_id] = capped
        for index, episode in enumerate(group.episodes):
            if (group_id, index) in self._running:
                self._advance(self._running[group_id, index])
            elif episode.finish is not None:
                self.scoring.ask(source, group, index)
            elif source.task.name in self._lines:
                self._lines[source.task.name].join((group_id, index))
            else:
                self._open(source, group, index)
        self._open_waiting()
        self._report_if_idle(group_id)

    def take_cancelled(self) -> list[str]:
        """Return the ids of engine requests whose tokens nobody wants any more."""
        return self.turns.take_cancelled()

    def take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def take_lengths(self) -> dict[str, list[int]]:
        """Return, by task, the sampled tokens of the episodes that ended since the last call."""
        lengths = dict(self._lengths)
        self._lengths.clear()
        return lengths

    @property
    def is_decoding(self) -> bool:
        return self.turns.is_decoding

    @property
    def unfinished_episodes(self) -> int:
        return len(self._running)

    def playing(self, group_id: int) -> list[RunningEpisode]:
        """Return a group's unfinished episodes."""
        ids = ((group_id, index) for index in range(len(self.groups[group_id].episodes)))
        return [self._running[id] for id in ids if id in self._running]

    def between_turns(self) -> list[RunningEpisode]:
        """Return the episodes that await their environment, and may then ask for another turn."""
        return [each for _, each in sorted(self._with_workers.items()) if not each.turns]

    def absorb(self, deltas: Iterable[Delta]) -> None:
        """Append the engine's new tokens to their episodes, as requests or the rollout end."""
        ended = self.turns.absorb(deltas)
        for running in ended:
            if running.wait:
                self._advance(running)
        for running in ended:  # only now, or one that has yet to be advanced would look paused
            self._report_if_idle(running.play.id[0])

    def collect(self, wait_s: float | None) -> None:
        """Process the scores and environment replies that worker processes have sent.

        Args:
            wait_s: how long to wait for the first. None waits for all, so that the clock decides
                nothing.
        """
        if wait_s is None:
            arrived = self.scoring.wait_for_all()
            self._settle(lambda running: not running.turns)
            self._take_arrivals(0)
        else:
            self._tick()
            arrived = self._take_arrivals(wait_s)
        for id in arrived:
            self._receive(id)
        self._open_waiting()
        for line in self._lines.values():
            if line.is_stalled:
                for group_id in sorted({group_id for group_id, _ in line.waiting}):
                    self._report_if_idle(group_id)
        self._count_late_events()

    def release(self, kept: Container[str] = ()) -> list[str]:
        """Drop all engine requests except those in `kept`, and return the ids to abort in vLLM.

        The episodes keep every token that they have.
        """
        return self.turns.release(kept)

    def state_of(self, group_id: int) -> State:
        """Tell whether a group is unfinished, ready to train, or dropped by dynamic sampling."""
        group = self.groups[group_id]
        if any(episode.score is None for episode in group.episodes):
            return State.PAUSED
        if group.is_kept is None:
            for episode in group.episodes:
                episode.reward = episode.score.value if episode.score else None
            grade = self._rows.task(group_id).grade
            group.is_kept = grade(group.episodes) if grade else True
        return State.ACCEPTED if group.is_kept else State.DROPPED

    @property
    def scores(self) -> list[float]:
        """Return the scores given in this step, including those of dropped or carried-over groups.

        A cut-off episode counts with its rewards so far, but no more than the lowest final score.
        """
        given = self.scoring.given
        final = [score.value for score in given if score.value is not None]
        lowest = min(final, default=math.inf)
        return final + [min(score.so_far, lowest) for score in given if score.is_cut]

    def warn_of_failures(self) -> None:
        """Warn of each task's first failure, and end the run if all observations are too long."""
        for task in self.tasks:
            task.environment.failure_rate.warn_once()
            if task.reward:
                task.reward.failure_rate.warn_once()
            task.environment.check_replies_fit(len(task.prompts))

    def remove(self, group_id: int) -> Group:
        """Stop playing a started group that awaits no worker, and return it with all its tokens."""
        del self._active[group_id]
        for running in self.playing(group_id):
            self.turns.cancel_all(running)
            running.close()
            del self._running[running.play.id]
        return self.groups.pop(group_id)

    def close(self) -> None:
        """Give up the unfinished episodes. The tasks' environments and rewards stay open."""
        for running in self._running.values():
            running.close()
        self._running.clear()
        self._with_workers.clear()

    # Checkpoints.

    def prepare_save(self) -> None:
        """Prepare partial rollout's unfinished groups for a checkpoint, between two rollouts.

        Calls of users' code that are running are waited for, or a resume would run them again.
        """
        self._active = {}
        self._settle(_ends_by_itself)
        plays = [running.play for running in self._running.values()]
        saving = [(play.episode, play.save()) for play in plays if play.save]
        for episode, state in saving:
            episode.environment = state.result()

    def resume(self) -> None:
        """Resume partial rollout's groups from a checkpoint, and score finished episodes again."""
        for tally in self._rows.tallies:
            tally.episodes_per_step = sum(len(group.episodes) for group in self.groups.values())
        for group in self.groups.values():
            self._resume_group(group)
        self._settle(_ends_by_itself)
        for id in self.scoring.wait_for_all():
            self._receive(id)
        self._restarted = self.counts[RESTARTED]

    def _resume_group(self, group: Group) -> None:
        source = self._rows.read(group.id)
        source.describe(group)
        environment = source.task.environment
        # An environment's own rewards cannot be computed again, and those of edited code must not
        # be compared with those of the old.
        known = {episode.fingerprint for episode in group.episodes} - {None}
        if known - {environment.fingerprint}:
            group.episodes = source.new_episodes()
            self.counts[RESTARTED] += len(group.episodes)
            return

        source.find_images(group)
        scored = [index for index, episode in enumerate(group.episodes) if episode.score]
        for index, episode in enumerate(group.episodes):
            episode.score = None
            episode.fingerprint = environment.fingerprint
            if episode.finish is not None:
                continue
            episode.cache_version = NOT_SAMPLED  # its KV blocks died with the engine
            if episode.environment is not None:
                self._open(source, group, index)
            elif environment.most_open_episodes:
                group.episodes[index] = source.new_episodes()[index]
                self.counts[RESTARTED] += 1
        for index in scored:
            self.scoring.ask(source, group, index)

    # Playing.

    def _open(self, source: TaskRow, group: Group, index: int) -> None:
        """Have the environment begin to play an episode, or go on with one from a checkpoint."""
        id = (group.id, index)
        play = source.play(group, index, wake=functools.partial(self._arrived.put, id))
        self._running[id] = RunningEpisode(play, source)
        self._advance(self._running[id], go_on=True)

    def _open_waiting(self) -> None:
        for line in self._lines.values():
            for group_id, index in line.let_in():
                self._open(self._rows.read(group_id), self.groups[group_id], index)

    def _advance(self, running: RunningEpisode, go_on: bool = False) -> None:
        """Take an episode as far as it can go without waiting, and have it scored if it ends.

        Args:
            go_on: first resume its coroutine, which is new or whose worker has answered.
        """
        id = running.play.id
        may_sample = id[0] in self._active
        capped = self._active.get(id[0], False)
        while True:
            if go_on:
                running.go_on()
                if not running.awaits_turn:
                    break
            self.turns.serve(running, may_sample, capped)
            go_on = running.awaits_turn and running.can_go_on
            if not go_on:
                break

        if running.awaits_worker:
            self._with_workers[id] = running
        else:
            self._with_workers.pop(id, None)
        if running.wait is None:
            self.turns.cancel_all(running)
            del self._running[id]
            self._lengths[running.play.task.name].append(running.play.sampled)
            self.scoring.ask(running.source, self.groups[id[0]], id[1])

    def _receive(self, id: EpisodeId) -> None:
        """Act on whatever has arrived for an episode: a score, a reply or a request for a turn."""
        self.scoring.receive(id)
        if id in self._with_workers:
            running = self._with_workers[id]
            self._advance(running, go_on=running.can_go_on)
        self._report_if_idle(id[0])

    def _settle(self, is_awaited: Callable[[RunningEpisode], bool]) -> None:
        """Wait until each selected episode needs a model turn or has ended.

        Their results are processed in the order of their ids, so that timing decides nothing.
        """
        ids = sorted(self._with_workers)
        while ids:
            for id in ids:
                running = self._with_workers[id]
                while is_awaited(running) and running.is_thinking:
                    self._wait_briefly(running)
            for id in ids:
                self._receive(id)
            ids = [id for id in sorted(self._with_workers) if is_awaited(self._with_workers[id])]

    def _wait_briefly(self, running: RunningEpisode) -> None:
        assert running.wait
        if running.wait.idle_limit_s is None:
            concurrent.futures.wait([running.wait.future])
        else:  # it may ask for a turn instead of ending
            self._take_arrivals(_TICK_S)
            self._tick()

    def _take_arrivals(self, wait_s: float) -> list[EpisodeId]:
        arrived = []
        if wait_s and (self._with_workers or self.scoring.pending):
            with contextlib.suppress(Empty):
                arrived.append(self._arrived.get(timeout=wait_s))
        while not self._arrived.empty():
            arrived.append(self._arrived.get())
        return arrived

    def _tick(self) -> None:
        """Advance the idle timers of episodes that await user code. Only rollout time counts."""
        now = time.monotonic()
        passed = now - self._ticked
        if passed < _TICK_S:
            return
        self._ticked = now
        for id, running in self._with_workers.items():
            if running.is_thinking:
                running.idle_s += passed
                if running.can_go_on:
                    self._arrived.put(id)

    def _count_late_events(self) -> None:
        for task, tally in zip(self.tasks, self._rows.tallies, strict=True):
            while task.environment.late_events:
                name, failure = task.environment.late_events.popleft()
                self.counts[name] += 1
                if failure:
                    task.environment.failure_rate.record(failure, tally.episodes_per_step)

    def _report_if_idle(self, group_id: int) -> None:
        """Report a group's state to the scheduler once all its episodes are finished or paused."""
        if group_id not in self._active:
            return
        indices = range(len(self.groups[group_id].episodes))
        if not any(self._is_busy((group_id, index)) for index in indices):
            del self._active[group_id]
            self._events.append((group_id, self.state_of(group_id)))

    def _is_busy(self, id: EpisodeId) -> bool:
        for line in self._lines.values():
            if id in line.waiting:
                return not line.is_stalled
        running = self._running.get(id)
        return id in self.scoring.pending or (running is not None and not running.is_paused)


def _ends_by_itself(running: RunningEpisode) -> bool:
    """Tell whether an episode waits for work that needs no further turn of the policy."""
    return running.wait is not None and running.wait.idle_limit_s is None
