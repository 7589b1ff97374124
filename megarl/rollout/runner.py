"""The runner takes each of a replica's episodes from its prompt to its score.

An episode is played by its task's environment (envs/base.py), with the turns that turn_server.py
gets from the engine. Then the task's reward scores it, and the whole group is graded.
"""

import concurrent.futures
import functools
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from queue import Empty, SimpleQueue

from megarl.data.store import Row
from megarl.envs.play import RESTARTED, Play, Tally
from megarl.rollout import scores
from megarl.rollout.replica import Delta, Request
from megarl.rollout.running import RunningEpisode
from megarl.rollout.scheduler import Event, State
from megarl.rollout.turn_server import TurnServer
from megarl.tasks.task import Task
from megarl.types import NOT_SAMPLED, Episode, EpisodeId, Group, Score

_TICK_S = 0.1  # between two looks at the clocks of idle episodes


class EpisodeRunner:
    """This holds the groups of one replica, on its leader. The step loop (loop.py) drives it.

    The group with the id g answers position g // len(tasks) of the task tasks[g % len(tasks)].
    `TurnServer` describes the other arguments.

    Attributes:
        counts: this step's metrics by name.
        scores: this step's final scores, whatever becomes of their groups.
    """

    def __init__(self, tasks: Sequence[Task], budget_steps: int = 0, keep_kv: bool = False) -> None:
        self.tasks = list(tasks)
        self.groups: dict[int, Group] = {}
        self.counts: Counter[str] = Counter()
        self.scores: list[float] = []
        self._tallies = [Tally(self.counts) for _ in self.tasks]
        self._turns = TurnServer(self.counts, budget_steps, keep_kv)
        self._running: dict[EpisodeId, RunningEpisode] = {}
        self._with_workers: dict[EpisodeId, RunningEpisode] = {}  # those that await users' code
        self._scoring: dict[EpisodeId, Future[Score]] = {}
        self._arrived: SimpleQueue[EpisodeId] = SimpleQueue()  # episodes with news, from any thread
        self._active: dict[int, bool] = {}  # unreported groups, and whether the budget caps them
        self._events: list[Event] = []
        self._restarted = 0
        self._ticked = time.monotonic()

    # What the step loop calls.

    def begin(self, version: int, episodes_per_step: dict[str, int]) -> None:
        """Open a rollout, whose tokens will carry this policy version.

        Args:
            episodes_per_step: how many episodes each task has in a step on this replica.
        """
        self._turns.version = version
        for task, tally in zip(self.tasks, self._tallies, strict=True):
            tally.episodes_per_step = episodes_per_step[task.name]
        # A group that finished too late for the last rollout is reported again when it is started.
        self._events = []
        self._active = {}
        self.scores = []
        self.counts.clear()
        self.counts[RESTARTED] = self._restarted
        self._restarted = 0
        self._ticked = time.monotonic()

    def start(self, group_id: int, capped: bool) -> None:
        """Begin a new group, or go on with a carried one, perhaps under the step's token budget."""
        row = self._row(group_id)
        if group_id not in self.groups:
            self.groups[group_id] = Group(group_id, self._new_episodes(group_id))
            self._describe(self.groups[group_id], row)
        self._active[group_id] = capped
        for id in self._ids(group_id):
            if id in self._running:
                self._advance(self._running[id])
            elif self._episode(id).finish is None:
                self._advance(self._open(id, row), go_on=True)
            else:
                self._ask_for_score(id, row)
        self._report_if_idle(group_id)

    def take_requests(self) -> list[Request]:
        return self._turns.take_requests()

    def take_cancelled(self) -> list[str]:
        """Return the ids of engine requests whose tokens nobody wants any more."""
        return self._turns.take_cancelled()

    def take_events(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    @property
    def is_decoding(self) -> bool:
        return self._turns.is_decoding

    def absorb(self, deltas: Iterable[Delta]) -> None:
        """Take in the engine's new tokens, which come when a request ends or at a drain."""
        ended = self._turns.absorb(deltas)
        for running in ended:
            if running.wait:
                self._advance(running)
        for running in ended:  # only now, or one that has yet to be advanced would look paused
            self._report_if_idle(running.play.id[0])

    def collect(self, wait_s: float | None) -> None:
        """Take in the scores and replies that workers have sent.

        Args:
            wait_s: how long to wait for the first. None waits for all, so that the clock decides
                nothing.
        """
        if wait_s is None:
            asked = sorted(self._scoring)
            self._settle(lambda running: not running.turns)
            concurrent.futures.wait([self._scoring[id] for id in asked])
            self._take_arrivals(0)
            arrived = asked
        else:
            self._tick()
            arrived = self._take_arrivals(wait_s)
        for id in arrived:
            self._receive(id)
        self._count_late_events()

    def release(self, kept: Container[str] = ()) -> list[str]:
        """Forget requests, and return the ids of those in the engine. Episodes keep every token."""
        return self._turns.release(kept)

    def state_of(self, group_id: int) -> State:
        """Tell whether a group is unfinished, or has been kept or dropped by its task's grading."""
        group = self.groups[group_id]
        if any(episode.score is None for episode in group.episodes):
            return State.PAUSED
        if group.is_kept is None:
            for episode in group.episodes:
                episode.reward = episode.score.value if episode.score else None
            grade = self._task(group_id).grade
            group.is_kept = grade(group.episodes) if grade else True
        return State.ACCEPTED if group.is_kept else State.DROPPED

    @property
    def counted(self) -> list[str]:
        """Return the names in `counts` that are metrics of the tasks' environments."""
        return list(dict.fromkeys(name for task in self.tasks for name in task.environment.counted))

    @property
    def reward_seconds(self) -> float:
        return sum(task.reward.seconds for task in self.tasks if task.reward)

    def warn_of_failures(self) -> None:
        """After a rollout, name each task's first failure, and end a run where no reply fits."""
        for task in self.tasks:
            task.environment.failure_rate.warn_once()
            if task.reward:
                task.reward.failure_rate.warn_once()
            task.environment.check_replies_fit(len(task.prompts))

    def close(self) -> None:
        """Give up the unfinished episodes. The tasks' environments and rewards stay open."""
        for running in self._running.values():
            running.close()
        self._running.clear()
        self._with_workers.clear()

    # Checkpoints.

    def prepare_save(self) -> None:
        """Between rollouts, bring `groups` into a state that a resumed run can go on from.

        Calls of users' code that are running are waited for, or a resume would run them again.
        """
        self._active = {}
        self._settle(_ends_by_itself)
        plays = [running.play for running in self._running.values()]
        saving = [(play.episode, play.save()) for play in plays if play.save]
        for episode, state in saving:
            episode.environment = state.result()

    def resume(self) -> None:
        """Take over `groups` from a checkpoint. The reward may have changed, so it scores anew."""
        for tally in self._tallies:
            tally.episodes_per_step = sum(len(group.episodes) for group in self.groups.values())
        for group in self.groups.values():
            self._resume_group(group)
        self._settle(_ends_by_itself)
        concurrent.futures.wait(self._scoring.values())
        for id in sorted(self._scoring):
            self._receive(id)
        self._restarted = self.counts[RESTARTED]

    def _resume_group(self, group: Group) -> None:
        environment = self._task(group.id).environment
        row = self._row(group.id)
        self._describe(group, row)
        # An environment's own rewards cannot be computed again, and those of edited code must not
        # be compared with those of the old.
        known = {episode.fingerprint for episode in group.episodes} - {None}
        if known - {environment.fingerprint}:
            group.episodes = self._new_episodes(group.id)
            self.counts[RESTARTED] += len(group.episodes)
            return

        self._find_images(group)
        scored = [id for id in self._ids(group.id) if self._episode(id).score]
        for id in self._ids(group.id):
            episode = self._episode(id)
            episode.score = None
            if episode.finish is not None:
                continue
            episode.cache_version = NOT_SAMPLED  # its KV blocks died with the engine
            if episode.environment is not None:
                self._advance(self._open(id, row), go_on=True)
            elif environment.most_open_episodes:
                self._play(id, row).start_again()
        for id in scored:
            self._ask_for_score(id, row)

    def _find_images(self, group: Group) -> None:
        """Give a resumed group's images their sources, since a checkpoint only names the data's."""
        sequences = [s for episode in group.episodes for s in episode.sequences if s.images]
        if not sequences:
            return
        shown = self._task(group.id).prompts.images(self._position(group.id))
        sources = {image.digest: image.source for image in shown}
        for sequence in sequences:
            sequence.images = [
                image
                if image.source
                else replace(image, source=sources[image.digest], is_data=True)
                for image in sequence.images
            ]

    # Playing.

    def _play(self, id: EpisodeId, row: Row) -> Play:
        group_id = id[0]
        wake = functools.partial(self._arrived.put, id)
        task = self._task(group_id)
        tally = self._tally(group_id)
        return Play(id, self._episode(id), task, self._position(group_id), row, tally, wake)

    def _open(self, id: EpisodeId, row: Row) -> RunningEpisode:
        self._running[id] = RunningEpisode(self._play(id, row))
        return self._running[id]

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
            self._turns.serve(running, may_sample, capped)
            go_on = running.awaits_turn and running.can_go_on
            if not go_on:
                break

        if running.awaits_worker:
            self._with_workers[id] = running
        else:
            self._with_workers.pop(id, None)
        if running.wait is None:
            self._turns.cancel_all(running)
            del self._running[id]
            self._ask_for_score(id, running.play.row)

    def _receive(self, id: EpisodeId) -> None:
        """Act on whatever has arrived for an episode: a score, a reply or a request for a turn."""
        if id in self._scoring and self._scoring[id].done():
            self._take_score(id, self._scoring.pop(id).result())
        elif id in self._with_workers:
            running = self._with_workers[id]
            self._advance(running, go_on=running.can_go_on)
        self._report_if_idle(id[0])

    def _settle(self, is_awaited: Callable[[RunningEpisode], bool]) -> None:
        """Wait until the chosen episodes need the policy or have ended, and take them in order."""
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
        try:
            if wait_s and (self._with_workers or self._scoring):
                arrived.append(self._arrived.get(timeout=wait_s))
        except Empty:
            pass
        while not self._arrived.empty():
            arrived.append(self._arrived.get())
        return arrived

    def _tick(self) -> None:
        """Move the clocks of idle episodes on. They stand still between rollouts."""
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
        for task, tally in zip(self.tasks, self._tallies, strict=True):
            while task.environment.late_events:
                name, failure = task.environment.late_events.popleft()
                self.counts[name] += 1
                if failure:
                    task.environment.failure_rate.record(failure, tally.episodes_per_step)

    # Scoring.

    def _ask_for_score(self, id: EpisodeId, row: Row) -> None:
        """Send a finished episode to the reward, or its whole group if that takes groups."""
        task = self._task(id[0])
        ids = self._ids(id[0]) if task.reward and task.reward.takes_groups else [id]
        if any(each in self._scoring or self._episode(each).finish is None for each in ids):
            return
        transcripts = {}
        for each in ids:
            episode = self._episode(each)
            if episode.score is not None:
                continue
            episode.text = scores.response_text(episode, task.renderer)
            if task.reward is None or episode.failure:
                self._take_score(each, None)
            else:
                version = self._turns.version
                transcripts[each] = scores.transcript(row, episode, task.renderer, version)
        if task.reward and transcripts:
            futures = task.reward.submit(row, list(transcripts.values()))
            for each, future in zip(transcripts, futures, strict=True):
                self._scoring[each] = future
                future.add_done_callback(functools.partial(self._wake, each))

    def _wake(self, id: EpisodeId, _: Future[Score]) -> None:
        self._arrived.put(id)

    def _take_score(self, id: EpisodeId, judged: Score | None) -> None:
        task = self._task(id[0])
        if task.reward and judged:
            self.counts["failures"] += judged.failure is not None
            task.reward.failure_rate.record(judged.failure, self._tally(id[0]).episodes_per_step)
        episode = self._episode(id)
        episode.score = scores.final_score(episode, judged, task.environment.gives_reward)
        if episode.score.value is not None:
            self.scores.append(episode.score.value)

    def _report_if_idle(self, group_id: int) -> None:
        """Tell the scheduler of a group once none of its episodes decodes or awaits an answer."""
        if group_id in self._active and not any(map(self._is_busy, self._ids(group_id))):
            del self._active[group_id]
            self._events.append((group_id, self.state_of(group_id)))

    def _is_busy(self, id: EpisodeId) -> bool:
        return id in self._scoring or (id in self._running and not self._running[id].is_paused)

    # Finding a group's parts.

    def _task(self, group_id: int) -> Task:
        return self.tasks[group_id % len(self.tasks)]

    def _tally(self, group_id: int) -> Tally:
        return self._tallies[group_id % len(self.tasks)]

    def _position(self, group_id: int) -> int:
        return group_id // len(self.tasks)

    def _row(self, group_id: int) -> Row:
        return self._task(group_id).prompts.row(self._position(group_id))

    def _ids(self, group_id: int) -> list[EpisodeId]:
        return [(group_id, index) for index in range(len(self.groups[group_id].episodes))]

    def _episode(self, id: EpisodeId) -> Episode:
        return self.groups[id[0]].episodes[id[1]]

    def _describe(self, group: Group, row: Row) -> None:
        group.task = self._task(group.id).name
        group.row = row.number
        group.data = row.record

    def _new_episodes(self, group_id: int) -> list[Episode]:
        task = self._task(group_id)
        tokens = task.prompts.tokens(self._position(group_id))
        images = task.prompts.images(self._position(group_id))
        episodes = [Episode.from_prompt(tokens, images) for _ in range(task.sampling.n)]
        for episode in episodes:
            episode.fingerprint = task.environment.fingerprint
        return episodes


def _ends_by_itself(running: RunningEpisode) -> bool:
    """Tell whether an episode waits for work that needs no further turn of the policy."""
    return running.wait is not None and running.wait.idle_limit_s is None
