"""The rollout loop runs each unfinished episode as a coroutine, without an event loop."""

from collections import Counter
from dataclasses import dataclass

from megarl.envs.play import Play, TurnRequest, Wait
from megarl.rollout.task_rows import TaskRow


@dataclass(eq=False)
class OpenTurn:
    """Tracks a model turn that an environment has requested and the engine has not finished.

    Attributes:
        engine_id: the id of the engine request that is extending it, if there is one now.
        granted: the tokens that this request may still sample.
        prefill: the length of a continuation's prompt, until its first tokens arrive.
        computed: likewise, the tokens that the engine has computed for earlier turns in this step.
    """

    request: TurnRequest
    engine_id: str | None = None
    granted: int = 0
    prefill: int = 0
    computed: int = 0


class RunningEpisode:
    """A running episode is an environment's suspended coroutine, with the turns that it awaits.

    Attributes:
        wait: what the coroutine is suspended on. None before its start and after its end.
        idle_s: the time in rollouts since it last had an open turn.
        sampled_by_version: its numbers of sampled tokens, by policy version.
    """

    def __init__(self, play: Play, source: TaskRow) -> None:
        self.play = play
        self.source = source
        self.wait: Wait | None = None
        self.turns: list[OpenTurn] = []
        self.idle_s = 0.0
        self.sampled_by_version = Counter(play.episode.sequence.versions if play.sampled else ())
        self._coroutine = play.task.environment.run(play)

    def go_on(self) -> None:
        """Run the environment's code for this episode until it next waits, or to its end."""
        self.idle_s = 0.0
        try:
            wait = self._coroutine.send(None)
        except StopIteration:
            self.wait = None
            return
        if not isinstance(wait, Wait):
            raise TypeError("Environment.play may await only the methods of its Play")
        self.wait = wait
        if not wait.is_turn:
            wake = self.play.wake
            wait.future.add_done_callback(lambda _: wake())

    def close(self) -> None:
        """Give the episode up, and let the environment's `finally` blocks run."""
        self._coroutine.close()

    @property
    def awaits_turn(self) -> bool:
        """Tell whether the episode's environment is waiting for the policy's next turn."""
        return self.wait is not None and self.wait.is_turn

    @property
    def awaits_worker(self) -> bool:
        """Tell whether an episode is waiting for user code, such as a tool, in a worker process."""
        return self.wait is not None and not self.wait.is_turn

    @property
    def can_go_on(self) -> bool:
        """Tell whether what an episode waits for has come, or it has been idle for too long."""
        if self.wait is None:
            return False
        limit = self.wait.idle_limit_s
        return self.wait.future.done() or (limit is not None and self.idle_s > limit)

    @property
    def is_thinking(self) -> bool:
        """Tell whether an episode's tool, environment or agent is busy, with no turn pending."""
        return self.awaits_worker and not (self.turns or self.play.inbox or self.can_go_on)

    @property
    def is_paused(self) -> bool:
        """Tell whether an episode awaits a model turn, but has no request running in the engine."""
        return bool(self.turns) and not any(turn.engine_id for turn in self.turns)
