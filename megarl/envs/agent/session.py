"""A session is one episode of an agent: its chat requests, their limits and their replies.

Its methods run on the background loop.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from megarl.envs.agent.history import History
from megarl.envs.agent.protocol import Answer, ApiError, ChatRequest
from megarl.envs.base import Setup
from megarl.envs.play import Play, TurnRequest
from megarl.envs.replies import Reply
from megarl.images import BadImage
from megarl.renderers.messages import with_system_prompt
from megarl.types import Episode
from megarl.utils.errors import UserError

# Runs one episode's agent, given its base URL, and gives its reward or its failure. Cancelling what
# it returns stops the agent.
Agent = Callable[[str], Awaitable[Reply]]

_LOST_REPLIES_PER_TURN = 8
_MOST_RETRIES = 64  # of a call that a limit refuses, before the agent is stopped


@dataclass(eq=False)
class Call:
    """Tracks one chat request of an agent, from its admission until its reply is delivered."""

    number: int
    request: ChatRequest
    turn: TurnRequest


class Session:
    """Admits one agent's chat requests within the episode's limits, and records their replies.

    Attributes:
        limit_met: the name of the limit that has refused or cut a call, unless the agent has
            found a way on since.
        has_cut_reply: some reply was ended by a limit, the agent's own `max_tokens` included.
        counts: metrics by name, which are added to the step's when the agent has ended.
    """

    def __init__(self, play: Play, setup: Setup) -> None:
        self.history = History(play.encoder, play.row.template_kwargs)
        self.limit_met: str | None = None
        self.has_cut_reply = False
        self.has_called = False
        self.counts: Counter[str] = Counter()
        self._play = play
        self._parser = play.parser
        self._sampling = play.task.sampling
        self._setup = setup
        self._numbers = itertools.count()
        self._open: set[Call] = set()
        self._agent: asyncio.Future[Reply] | None = None
        self._retries = 0

    async def run_agent(self, agent: Agent, url: str) -> Reply:
        """Run the agent until it ends or is stopped, and return its reward or its failure."""
        self._agent = asyncio.ensure_future(agent(url))
        await asyncio.wait([self._agent])
        for call in list(self._open):
            self.abandon(call)
        if not self._agent.cancelled():
            return self._agent.result()
        seconds = self._setup.config.tool_timeout_s
        key = self._setup.key("tool_timeout_s")
        return Reply(failure=f"it neither called the model nor ended in {seconds:g} s ({key})")

    async def stop_agent(self) -> None:
        if self._agent:
            self._agent.cancel()

    # One call.

    def admit(self, request: ChatRequest) -> Call:
        """Queue an agent's chat request for generation, or raise the ApiError that refuses it."""
        system_prompt = self._play.task.renderer.data.system_prompt
        request = replace(request, messages=with_system_prompt(request.messages, system_prompt))
        self._check_limits()
        context = self._context(request)
        number = next(self._numbers)
        sampling = replace(
            self._sampling,
            stop=(*self._sampling.stop, *request.stop),
            seed=hash((self._sampling.seed, number)),  # or a retry would sample the same answer
        )
        call = Call(number, request, TurnRequest(context, sampling, request.max_tokens))
        self._open.add(call)
        self.has_called = True
        self.limit_met = None
        self._retries = 0
        self._play.ask(call.turn)
        return call

    def _check_limits(self) -> None:
        # A client that hangs up on every call must come to an end too.
        lost = self.counts["agent/undelivered_replies"] // _LOST_REPLIES_PER_TURN
        most_calls = self._sampling.max_turns
        if self.history.exchanges + len(self._open) + lost >= most_calls:
            text = f"This episode has made its {most_calls} calls ({self._setup.key('max_turns')})."
            raise self._refusal("turns", text)
        if self._play.sampled >= self._sampling.response_limit:
            raise self._out_of_tokens()

    def _context(self, request: ChatRequest) -> Episode:
        limit = self._sampling.total_limit
        if not self.history.encoder.exceeds(request.messages, limit):
            try:
                tokens, images = self.history.context(request.messages, request.tools)
            except (UserError, BadImage) as error:
                raise ApiError(400, str(error), "invalid_value") from None
            if not tokens:
                raise ApiError(400, "The messages have no text.", "invalid_value")
            if len(tokens) < limit:
                return Episode.from_prompt(tokens, images)
        key = self._setup.key("max_total_length")
        text = (
            f"This model's maximum context length is {limit} tokens ({key}), and the messages "
            "leave no room for an answer."
        )
        raise self._refusal("length", text, "context_length_exceeded")

    def _out_of_tokens(self) -> ApiError:
        key = self._setup.key("max_response_length")
        text = f"This episode has used its {self._sampling.response_limit} tokens ({key})."
        return self._refusal("length", text)

    def _refusal(self, limit: str, text: str, code: str = "episode_limit_reached") -> ApiError:
        """Record that a limit refused an agent's request, and stop an agent that keeps retrying."""
        self.limit_met = limit
        if not self._open:
            self._retries += 1
        if self._retries > _MOST_RETRIES and self._agent:
            self._agent.cancel()
        return ApiError(400, text, code)

    def answer(self, call: Call) -> Answer:
        """Build the reply to an agent's chat request, once the engine has finished generating it.

        Raises:
            ApiError: the episode's other calls have used up its tokens.
        """
        request = call.request
        sequence = call.turn.episode.sequence
        turn = sequence.last_turn
        if not turn:
            self._open.remove(call)
            raise self._out_of_tokens()
        context = sequence.tokens[: -len(turn)]
        text = self._parser.text(turn)
        # As in OpenAI's API, the text ends before the first stop string.
        stops = [text.index(stop) for stop in request.stop if stop in text]
        text = text[: min(stops, default=None)]
        tools = request.tools if request.reads_calls else None
        message = self._parser.parse(context, text, tools, salt=call.number).message
        if "tool_calls" in message and not request.allows_parallel_calls:
            message["tool_calls"] = message["tool_calls"][:1]
        return Answer(message, call.turn.done.result(), len(context), len(turn))

    def deliver(self, call: Call, answer: Answer) -> None:
        """Record that an agent has been sent a reply, so that the reply's tokens are trained."""
        request = call.request
        self.history.add(request.messages, request.tools, answer.message, call.turn.episode)
        self._open.remove(call)
        if answer.finish == "length":
            self.has_cut_reply = True
            if answer.completion_tokens != request.max_tokens:  # so it was one of the run's limits
                self.limit_met = self.limit_met or "length"

    def is_open(self, call: Call) -> bool:
        return call in self._open

    def abandon(self, call: Call) -> None:
        """Cancel an agent's request whose reply was not delivered. Its tokens are not trained."""
        if call in self._open:
            self._open.remove(call)
            self.counts["agent/undelivered_replies"] += 1
            call.turn.done.cancel()
            self._play.wake()
