"""Defines `Play`, the handle through which an environment gets the policy's turns in an episode.

`Environment.play` is a coroutine, but no event loop runs it: the rollout loop resumes it between
engine steps (rollout/running.py). So it may await only the methods of its `Play`. Requests and
half-written turns stay with the rollout loop, so an update or a save can fall anywhere.
"""

from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, TypeVar

from megarl.images import BadImage
from megarl.renderers.messages import Message, Messages, answering, with_system_prompt
from megarl.renderers.pictures import tagged
from megarl.types import NOT_SAMPLED, Episode, EpisodeId

if TYPE_CHECKING:
    from megarl.data.store import Row
    from megarl.renderers.chat import Tools
    from megarl.renderers.observations import ObservationEncoder
    from megarl.renderers.turns import Turn, TurnParser
    from megarl.rollout.sampling import Sampling
    from megarl.tasks.task import Task

T = TypeVar("T")
RESTARTED = "partial/restarted_episodes"


class LimitReached(Exception):
    """An environment raises this exception to end an episode at a limit on its tokens or turns.

    Args:
        finish: the limit's name, which becomes the episode's `finish`.
        is_cut: the environment was not done, so its rewards so far are no final score.
    """

    def __init__(self, finish: str, is_cut: bool = True) -> None:
        super().__init__(finish)
        self.finish = finish
        self.is_cut = is_cut


class EpisodeFailed(Exception):
    """An environment raises this exception to end an episode without a score, and says why."""


@dataclass(eq=False)
class TurnRequest:
    """An environment asks the policy to extend an episode's last sequence by one turn.

    Attributes:
        max_tokens: a limit on this turn alone, beside the limits in `sampling`.
        done: gets "stop" if the model ended the turn, or "length" if a limit did. Cancelling it
            withdraws the request.
        on_tokens: if set, the rollout loop calls it with the turn's new tokens as they are sampled.
    """

    episode: Episode
    sampling: "Sampling"
    max_tokens: int | None = None
    done: Future[str] = field(default_factory=Future)
    on_tokens: Callable[[list[int]], None] | None = None


@dataclass(frozen=True)
class Wait:
    """An episode's coroutine yields a `Wait` to tell the rollout loop which future it awaits.

    Attributes:
        is_turn: the future is a `TurnRequest`'s, which the rollout loop itself completes.
        idle_limit_s: resume anyway after that many seconds without an open `TurnRequest`.
    """

    future: Future[Any]
    is_turn: bool = False
    idle_limit_s: float | None = None

    def __await__(self) -> Generator["Wait", None, None]:
        yield self


@dataclass(eq=False)
class Tally:
    """Counts one task's episode events, such as failures, on one engine replica.

    Attributes:
        counts: this step's metrics by name, shared by all of the runner's tasks.
        episodes_per_step: the task's on this replica, over which its share of failures is taken.
        has_success: some episode has ended without a failure.
    """

    counts: Counter[str]
    episodes_per_step: int = 0
    has_success: bool = False


class Play:
    """A play is an environment's handle on one episode in progress.

    Attributes:
        episode: its tokens and messages so far. An environment adds its rewards there.
        sampled: the number of tokens that the policy has sampled for it, over all requests.
        inbox: requests that the rollout loop has not seen yet.
        save: set by an environment whose state a checkpoint can keep. It gives that state, or
            None, and a resumed episode finds it in `episode.environment`.
    """

    def __init__(
        self,
        id: EpisodeId,
        episode: Episode,
        task: "Task",
        position: int,
        row: "Row",
        tally: Tally,
        wake: Callable[[], None],
    ) -> None:
        self.id = id
        self.episode = episode
        self.task = task
        self.row = row
        self.tally = tally
        self.wake = wake
        self.sampled = episode.sampled
        self.inbox: deque[TurnRequest] = deque()
        self.save: Callable[[], Future[bytes | None]] | None = None
        self._position = position

    # Waiting.

    async def turn(self) -> None:
        """Wait until the policy has written its next turn into the episode.

        Raises:
            LimitReached: the tokens ran out before the model ended the turn.
        """
        request = TurnRequest(self.episode, self.task.sampling)
        self.inbox.append(request)
        await Wait(request.done, is_turn=True)
        if request.done.result() == "length":
            raise LimitReached("length")

    def ask(self, request: TurnRequest) -> None:
        """Ask the policy for a turn without waiting for it. Any thread may call this."""
        self.inbox.append(request)
        self.wake()

    async def wait(self, future: Future[T]) -> T:
        """Wait for a worker process's result while the engine decodes other episodes.

        A checkpoint waits for it too, so it must not depend on the policy.
        """
        await Wait(future)
        return future.result()

    async def wait_while_active(self, future: Future[Any], idle_limit_s: float) -> None:
        """Wait for a running agent, but give up once it has sent the policy nothing for too long.

        Only time in rollouts counts as idle. A checkpoint does not wait for such work.
        """
        await Wait(future, idle_limit_s=idle_limit_s)

    # The conversation.

    @property
    def parser(self) -> "TurnParser":
        return self.task.environment.parser(self.task.renderer)

    @property
    def encoder(self) -> "ObservationEncoder":
        return self.task.environment.encoder(self.task.renderer)

    @property
    def tools(self) -> "Tools":
        """Return the tool schemas that the model sees: the episode's, the row's or the run's."""
        return self.episode.tools or self.row.tools or self.task.renderer.tools

    def raw_turn(self) -> Message:
        """Return the model's latest turn as a message, with reasoning and tool calls unparsed."""
        return {"role": "assistant", "content": self.parser.text(self.episode.sequence.last_turn)}

    def parsed_turn(self) -> "Turn":
        """Return the model's latest turn, split into its reasoning, its text and its tool calls."""
        sequence = self.episode.sequence
        turn = sequence.last_turn
        return self.parser.parse(sequence.tokens[: -len(turn)], self.parser.text(turn), self.tools)

    def conversation(self, last_turn: Message) -> Messages:
        """Return all of the episode's messages, followed by the given turn of the model."""
        opening = [tagged(message) for message in self.episode.opening or self.row.messages]
        turns = [tagged(message) for message in (*self.episode.messages, last_turn)]
        if opening and opening[-1]["role"] == "assistant":  # the row began the first turn
            begun = opening.pop()["content"]
            turns[0] = turns[0] | {"content": begun + turns[0]["content"]}
        return opening + turns

    def begin(self, messages: Messages, tools: "Tools" = None) -> None:
        """Write the episode's prompt. Without messages the row's own are used.

        Raises:
            EpisodeFailed: there is no prompt, it is too long, or one of its images is unreadable.
        """
        episode = self.episode
        episode.tools = tools
        own = with_system_prompt(messages, self.task.renderer.data.system_prompt)
        shown = own or self.row.messages
        if not shown:
            raise EpisodeFailed(f"it gave no opening messages, and {self.row.where} has no prompt")
        if not (own or tools):
            return
        limit = self.task.sampling.prompt_limit
        if self.encoder.exceeds(own, limit):
            raise self.prompt_too_long()
        tokens = self.encoder.opening(shown, self.tools, self.row.template_kwargs)
        try:
            tokens, images = self.encoder.with_images(tokens, shown)
        except BadImage as error:
            raise EpisodeFailed(f"in its opening messages: {error}") from None
        if len(tokens) > limit:
            raise self.prompt_too_long()
        images = [replace(image, is_data=not own) for image in images]
        episode.opening = own
        episode.sequences = Episode.from_prompt(tokens, images).sequences

    def prompt_too_long(self) -> EpisodeFailed:
        limit = self.task.sampling.prompt_limit
        return EpisodeFailed(f"it gave a prompt of over {limit} tokens (data.max_prompt_length)")

    def observe(
        self, turn: Message, messages: Messages | None, calls: Sequence[Message] = ()
    ) -> None:
        """Append the environment's reply to the model's latest turn. Its tokens are not trained.

        Args:
            turn: the model's turn, as the conversation should record it.
            messages: the reply. None stands for one that was too long even to be sent here.
            calls: the tool calls that it answers.

        Raises:
            LimitReached: no further turn may follow, so the episode ends with the model's.
            EpisodeFailed: one of the reply's images is unreadable.
        """
        episode = self.episode
        sequence = episode.sequence
        limit = self.task.sampling.observation_limit
        if messages is None or self.encoder.exceeds(messages, limit):
            self._check_room(limit + 1)
        assert messages is not None
        messages = answering(calls, messages)
        tokens = self.encoder.observation(
            messages, sequence.tokens[-1], calls, self.tools, self.row.template_kwargs
        )
        try:
            tokens, images = self.encoder.with_images(tokens, messages, len(sequence.tokens))
        except BadImage as error:
            raise EpisodeFailed(f"in its reply: {error}") from None
        self._check_room(len(tokens))
        episode.messages += [turn, *messages]
        sequence.extend(tokens, [0.0] * len(tokens), NOT_SAMPLED)
        sequence.images += images

    def _check_room(self, reply_tokens: int) -> None:
        finish = self.task.sampling.limit_met(self.episode, reply_tokens)
        if finish == "turns":  # every turn has been answered, so the score is complete
            raise LimitReached(finish, is_cut=False)
        self.task.environment.note_reply(self.row.number, fits=finish != "observation")
        if finish:
            raise LimitReached(finish)

    # Bookkeeping.

    def record_outcome(self, failure: str | None) -> None:
        """Count a tool's or environment's failure or success towards `max_tool_failure_rate`."""
        self.tally.counts["tools/failures"] += failure is not None
        self.task.environment.failure_rate.record(failure, self.tally.episodes_per_step)

    def start_again(self) -> None:
        """Throw away what a resumed episode has done so far, and go back to the row's prompt."""
        prompts = self.task.prompts
        fresh = Episode.from_prompt(prompts.tokens(self._position), prompts.images(self._position))
        fresh.fingerprint = self.task.environment.fingerprint
        vars(self.episode).update(vars(fresh))
        self.sampled = 0
        self.tally.counts[RESTARTED] += 1
