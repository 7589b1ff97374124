"""One episode of an agent, from its start to its reward. All of it runs on the background loop."""

import asyncio
import itertools
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from megarl.envs.agent.history import Exchange, History
from megarl.envs.agent.protocol import Answer, ApiError, ChatRequest
from megarl.envs.environment import Environment, as_reply
from megarl.envs.replies import Reply
from megarl.images import BadImage
from megarl.renderers.observations import ObservationEncoder
from megarl.renderers.turns import TurnParser
from megarl.types import Episode
from megarl.utils.errors import UserError

_LOST_REPLIES_PER_TURN = 8


class Limits(NamedTuple):
    calls: int
    response: int  # sampled tokens, over all calls
    total: int  # the tokens of one call, with its context


@dataclass(eq=False)
class Call:
    """The step loop extends `turn`, and then gives `done` the reason why it ended."""

    number: int
    request: ChatRequest
    turn: Episode
    max_tokens: int
    done: Future[str] = field(default_factory=Future)


class Outcome(NamedTuple):
    episode: Episode
    failure: str | None
    counts: Counter[str]


class Session:
    """`wake` tells the step loop that `inbox`, a call's `done` or `outcome` has changed."""

    outcome: Future[Outcome]

    def __init__(
        self,
        parser: TurnParser,
        encoder: ObservationEncoder,
        limits: Limits,
        wake: Callable[[], None],
    ) -> None:
        self.inbox: deque[Call] = deque()
        self._parser, self._encoder, self._limits, self.wake = parser, encoder, limits, wake
        self._history, self._numbers = History(encoder), itertools.count()
        self._open: set[Call] = set()
        self._agent: asyncio.Task[Any] | None = None
        self._limit_met: str | None = None
        self.counts: Counter[str] = Counter()

    async def run(self, environment: Environment, row: dict[str, Any], url: str) -> Outcome:
        link = await environment.process_for_episode()
        self._agent = asyncio.create_task(link.call({"row": row, "base_url": url}, None, ""))
        await asyncio.wait([self._agent])
        link.release()
        for call in list(self._open):
            self.abandon(call)
        if not self._agent.cancelled():
            return self._outcome(as_reply(self._agent.result()), self._limit_met)
        text = "it neither called the model nor ended in {:g} s ({})".format(*environment.timeout)
        return self._outcome(as_reply(text), None)

    @property
    def has_started(self) -> bool:
        return self._agent is not None

    async def time_out(self) -> None:
        if self._agent:
            self._agent.cancel()

    def _outcome(self, reply: Reply, limit: str | None) -> Outcome:
        episode, failure = self._history.episode(), reply.failure
        if failure and limit and episode.sequences:
            failure = None  # the client raised the limit's error, which is no fault of the agent
        elif not failure and not episode.sequences:
            failure = "it ended without having received a reply from the model"
        is_cut = episode.sampled >= self._limits.response
        episode.finish = "failure" if failure else limit or ("length" if is_cut else "stop")
        episode.rewards, episode.extras = [0.0 if failure else reply.reward], reply.extras
        return Outcome(episode, failure, self.counts)

    def admit(self, request: ChatRequest) -> Call:
        """Hand a call to the step loop, or raise the ApiError that refuses it."""
        try:
            turn, allowed = self._context(request)
        except ApiError as error:
            self._limit_met = error.limit or self._limit_met
            raise
        max_tokens = min(allowed, request.max_tokens or allowed)
        call = Call(next(self._numbers), request, turn, max_tokens)
        self._open.add(call)
        self.inbox.append(call)
        self.wake()
        return call

    def _context(self, request: ChatRequest) -> tuple[Episode, int]:
        limits, exchanges = self._limits, self._history.exchanges
        # A client that hangs up on every call must come to an end too.
        lost = self.counts["agent/undelivered_replies"] // _LOST_REPLIES_PER_TURN
        if len(exchanges) + len(self._open) + lost >= limits.calls:
            text = f"This episode has made its {limits.calls} calls (rollout.max_turns)."
            raise ApiError(400, text, "episode_limit_reached", "turns")
        if (left := limits.response - sum(each.turn.sampled for each in exchanges)) <= 0:
            text = (
                f"This episode has used its {limits.response} tokens (rollout.max_response_length)."
            )
            raise ApiError(400, text, "episode_limit_reached", "length")
        messages, tokens = request.messages, None
        if not self._encoder.exceeds(messages, limits.total):
            try:
                tokens, images = self._history.context(messages, request.tools)
            except (UserError, BadImage) as error:
                raise ApiError(400, str(error), "invalid_value") from None
        if tokens is None or len(tokens) >= limits.total:
            text = (
                f"This model's maximum context length is {limits.total} tokens "
                "(rollout.max_total_length), and the messages leave no room for an answer."
            )
            raise ApiError(400, text, "context_length_exceeded", "length")
        if not tokens:
            raise ApiError(400, "The messages have no text.", "invalid_value")
        return Episode.from_prompt(tokens, images), min(left, limits.total - len(tokens))

    def answer(self, call: Call) -> Answer:
        """Of a call that the step loop has finished. As in OpenAI's API, a stop string is cut."""
        sequence, request = call.turn.sequence, call.request
        context, text = (
            sequence.tokens[: sequence.prompt_length],
            self._parser.text(sequence.last_turn),
        )
        text = text[: min((text.index(s) for s in request.stop if s in text), default=None)]
        tools = request.tools if request.reads_calls else None
        message = self._parser.parse(context, text, tools, salt=call.number).message
        return Answer(message, call.done.result(), len(context), call.turn.sampled)

    def deliver(self, call: Call, answer: Answer) -> None:
        """The client has been sent the answer, so its tokens will be trained."""
        exchange = Exchange([*call.request.messages, answer.message], call.request.tools, call.turn)
        self._history.exchanges.append(exchange)
        self._open.remove(call)
        self._limit_met = None  # the agent has found a way on

    def is_open(self, call: Call) -> bool:
        return call in self._open

    def abandon(self, call: Call) -> None:
        """Unless it has been delivered."""
        if call in self._open:
            self._open.remove(call)
            self.counts["agent/undelivered_replies"] += 1
            call.done.cancel()
            self.wake()
