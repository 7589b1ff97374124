"""Every kind of environment is a subclass of `Environment`, with a coroutine that plays an episode.

Example:
    class Echo(Environment):
        gives_reward = True

        async def play(self, play):
            for _ in range(2):
                await play.turn()
                turn = play.raw_turn()
                play.episode.rewards.append(float("yes" in turn["content"]))
                play.observe(turn, [{"role": "user", "content": turn["content"]}])
            await play.turn()

    register_environment("echo", Echo)  # and then rollout.environment=echo
"""

import functools
import weakref
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megarl.config import RolloutConfig
from megarl.envs.play import EpisodeFailed, LimitReached, Play
from megarl.renderers.chat import Renderer
from megarl.renderers.observations import MOST_CHARS_PER_TOKEN, ObservationEncoder
from megarl.renderers.turns import TurnParser
from megarl.utils.errors import UserError
from megarl.utils.secrets import hide_secrets
from megarl.workers.failures import FailureRate
from megarl.workers.pool import Workers
from megarl.workers.process import Handler

if TYPE_CHECKING:
    from megarl.data.store import Row
    from megarl.data.stream import Prompts

OPEN_EPISODES = 256  # on each replica, of a kind whose episodes may each hold a sandbox
_MOST_GRACE_S = 30.0


@dataclass(frozen=True)
class Setup:
    """Holds the settings from which an environment is constructed.

    Attributes:
        given: a pickled function or class, in place of the FILE.py:NAME in `config`.
        key_prefix: "tasks.NAME." for a task's own keys, which messages put before each key.
        model_name: the name under which agents see the policy.
        speaks: this rank prints notes.
    """

    config: RolloutConfig
    given: bytes | None = None
    key_prefix: str = ""
    model_name: str = "policy"
    speaks: bool = True

    def key(self, name: str) -> str:
        """Return the full name of a key under `rollout`, as the user has to write it."""
        return f"{self.key_prefix}rollout.{name}"

    def workers(self, name: str, load: Callable[[str], Handler], cleans_up: bool) -> Workers:
        """Return a pool of processes for the user's code under the key `rollout.<name>`.

        Args:
            load: gets the full key in each process, and returns what answers its calls.
            cleans_up: the processes need time at the run's end, such as for `close` methods.
        """
        config = self.config
        key = self.key(name)
        workers = Workers(
            key,
            functools.partial(load, key),
            config.tool_workers,
            config.tool_timeout_s,
            self.key("tool_timeout_s"),
        )
        if cleans_up:
            workers.grace_s = min(config.tool_timeout_s, _MOST_GRACE_S)
        return workers


class Environment(ABC):
    """An environment answers the model's turns, and so decides how an episode goes.

    A subclass describes itself in the attributes below, so that no other code asks for its kind.

    Attributes:
        has_turns: an episode may have several turns, between which other code runs.
        writes_prompt: it writes each episode's prompt from the row's columns.
        gives_reward: it scores episodes itself. One that a limit cuts off has no final score.
        may_fork: an episode may have several sequences.
        most_open_episodes: set if an episode holds state beyond its tokens, such as a sandbox.
            Validation then keeps at most that many open on a replica, and a resumed episode starts
            again unless its state was saved.
        most_running_episodes: if set, further episodes of a rollout wait, and `play` is called for
            each when an earlier one has ended.
        counted: the names in `Tally.counts` that are its metrics.
        late_events: pairs of a metric's name and perhaps a failure, which any thread may add
            after an episode's end.
    """

    has_turns = True
    writes_prompt = False
    gives_reward = False
    may_fork = False
    most_open_episodes: int | None = None
    most_running_episodes: int | None = None
    counted: tuple[str, ...] = ("tools/errors", "tools/failures")
    failure_outcome = "ends the episode without a score"

    def __init__(self, setup: Setup, workers: Workers | None = None) -> None:
        self.setup = setup
        self.workers = workers
        self.key = workers.key if workers else setup.key("environment")
        self.most_reply_chars = MOST_CHARS_PER_TOKEN * setup.config.max_observation_length
        self.failure_rate = FailureRate(
            self.key,
            self.failure_outcome,
            setup.config.max_tool_failure_rate,
            setup.key("max_tool_failure_rate"),
        )
        self.late_events: deque[tuple[str, str | None]] = deque()
        self._parsers: dict[Renderer, TurnParser] = {}
        self._encoders: dict[Renderer, ObservationEncoder] = {}
        self._open_plays: weakref.WeakSet[Play] = weakref.WeakSet()
        self._has_fitting_reply = False
        self._rows_with_long_replies: set[int] = set()

    @abstractmethod
    async def play(self, play: Play) -> str | None:
        """Play one episode to its end, awaiting nothing but the methods of `play`.

        After a resume this is called again for an unfinished episode, whose tokens are kept.

        Returns:
            The episode's `finish`, or None for "stop".

        Raises:
            LimitReached, EpisodeFailed: these end the episode, and not the run.
        """

    async def run(self, play: Play) -> None:
        """Run one episode in its environment, and record in the episode why it has ended."""
        episode = play.episode
        if self.most_open_episodes:
            self._open_plays.add(play)
        try:
            episode.finish = await self.play(play) or "stop"
        except LimitReached as limit:
            episode.finish = limit.finish
            episode.is_cut = limit.is_cut
        except EpisodeFailed as failure:
            episode.finish = "failure"
            episode.failure = hide_secrets(str(failure))
            self._check_not_starved(play)
        finally:
            self._open_plays.discard(play)
        episode.environment = None
        play.tally.has_success |= episode.failure is None
        # An episode that was cut in its first turn says nothing about the environment's health.
        if self.has_turns and (episode.finish != "length" or episode.turns > 1):
            play.record_outcome(episode.failure)

    def _check_not_starved(self, play: Play) -> None:
        """End the run if a validation time-out looks like a wait for a paused episode's resources.

        Episodes that partial rollout carries stand still during validation, so that wait would
        never end, and validation would report a score that the model has not earned.
        """
        timeout_key = self.setup.key("tool_timeout_s")
        if f"({timeout_key})" not in (play.episode.failure or ""):
            return
        paused = sum(other.tally is not play.tally for other in self._open_plays)
        if paused and not (play.sampled and play.tally.has_success):
            raise UserError(
                f"{self.key}: an episode timed out outside training ({timeout_key}) while "
                f"{paused} episodes that partial rollout carries stood still. They keep their "
                "sandboxes, locks and connections meanwhile. Provide enough of those for both, "
                "or set rollout.partial.mode=none."
            )

    # What the run asks of it before the first episode.

    @property
    def tool_schemas(self) -> list[dict[str, Any]] | None:
        """Return the tool schemas that every prompt shows the model, if there are any."""
        return None

    @property
    def fingerprint(self) -> str:
        """Return a digest of the user's code that gives rewards, or "" if there is no such code."""
        return ""

    def check(self) -> None:
        """Load the user's code now, so that a mistake in it shows before any model is loaded."""
        if self.workers:
            _ = self.workers.description

    def check_rows(self, given: Iterable["Row"]) -> None:  # noqa: B027
        """Refuse rows for training or validation that the user's code could not be given."""

    def reads_calls(self, prompts: "Prompts | None") -> bool:
        """Tell whether the model's turns will be parsed for tool calls, given a task's rows."""
        return False

    def prepare(self, renderer: Renderer, prompts: "Prompts | None") -> None:
        """Refuse a chat template whose tool calls would have to be read, but cannot be."""
        names_format = self.has_turns and self.setup.config.tool_format != "auto"
        if names_format or self.reads_calls(prompts):
            _ = self.parser(renderer).format

    def parser(self, renderer: Renderer) -> TurnParser:
        if renderer not in self._parsers:
            self._parsers[renderer] = TurnParser(renderer, self.setup.config.tool_format)
        return self._parsers[renderer]

    def encoder(self, renderer: Renderer) -> ObservationEncoder:
        if renderer not in self._encoders:
            self._encoders[renderer] = ObservationEncoder(renderer)
        return self._encoders[renderer]

    # Replies that are too long.

    def note_reply(self, row_number: int, fits: bool) -> None:
        """Record whether an environment's reply was within `rollout.max_observation_length`."""
        self._has_fitting_reply |= fits
        if not self._has_fitting_reply:
            self._rows_with_long_replies.add(row_number)

    def check_replies_fit(self, rows: int) -> None:
        """End the run if every reply of the environment so far was too long to show to the model.

        Args:
            rows: how many the task has. One row with long replies among others ends no run.
        """
        if self._has_fitting_reply or len(self._rows_with_long_replies) < max(min(rows, 2), 1):
            return
        limit = self.setup.config.max_observation_length
        raise UserError(
            f"every reply of {self.key} has had more tokens than "
            f"{self.setup.key('max_observation_length')}={limit}, so each episode has ended at "
            "its first reply. Raise that limit, or shorten the replies."
        )

    # Its processes.

    @property
    def log(self) -> Path | None:
        """Return the file for what the user's code prints. None means standard error."""
        return self.workers.log if self.workers else None

    @log.setter
    def log(self, path: Path | None) -> None:
        if self.workers:
            self.workers.log = path

    def stop_processes(self) -> None:
        """End the worker processes. A later episode starts new ones."""
        if self.workers:
            self.workers.stop_processes()

    def close(self) -> None:
        """End the environment's worker processes for good, with any that user code started."""
        if self.workers:
            self.workers.close()
