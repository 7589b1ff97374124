"""A session is one episode of an agent: its chat requests, their limits and their replies.

Its methods run on the background loop.
"""

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace

from megarl.envs.agent.call import Call
from megarl.envs.agent.history import History
from megarl.envs.agent.prompts import Prompt, instruction_of, prompt_of
from megarl.envs.agent.protocols.base import Answer, ApiError, ChatRequest, invalid
from megarl.envs.agent.protocols.response_items import ResponseStore
from megarl.envs.base import Setup
from megarl.envs.play import Play
from megarl.envs.replies import Reply
from megarl.renderers.messages import with_system_prompt
from megarl.utils.errors import UserError

# Runs one episode's agent, given its base URL, and gives its reward or its failure. Cancelling what
# it returns stops the agent.
Agent = Callable[[str], Awaitable[Reply]]

_LOST_REPLIES_PER_TURN = 8
_MOST_RETRIES = 64  # of a call that a limit refuses, before the agent is stopped
_MOST_COUNTED_CONTEXTS = 8  # a longer text would hold up the other episodes' calls
_READ_KEYS = {"role", "content", "images", "reasoning_content", "tool_calls", "tool_call_id"}


class Session:
    """Admits one agent's chat requests within the episode's limits, and records their replies.

    Attributes:
        limit_met: the name of the limit that has refused or cut a call, unless the agent has
            found a way on since.
        has_cut_reply: some reply was ended by a limit, the agent's own `max_tokens` included.
        responses: what the Responses API has stored for later calls.
        counts: metrics by name, which are added to the step's when the agent has ended.
    """

    def __init__(self, play: Play, setup: Setup) -> None:
        self.history = History(play.encoder, play.row.template_kwargs)
        self.limit_met: str | None = None
        self.has_cut_reply = False
        self.has_called = False
        self.responses = ResponseStore()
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
        # This request may extend a stream whose end the server has yet to act on.
        for earlier in [call for call in self._open if not call.is_connected()]:
            self.abandon(earlier)
        request = self._with_system_prompt(request)
        self._check_limits()
        prompt = self._prompt(request, self._sampling.total_limit)
        if prompt is None or len(prompt) >= self._sampling.total_limit:
            raise self._refusal("length", self._too_long(), "context_length_exceeded")
        if request.tool_choice == "required" and not prompt.begun:
            request.ignored.add("tool_choice")
        number = next(self._numbers)
        sampling = replace(
            self._sampling,
            stop=(*self._sampling.stop, *request.stop),
            seed=hash((self._sampling.seed, number)),  # or a retry would sample the same answer
        )
        # Where a client hangs up in a live stream depends on the clock.
        is_live = request.streams and not self._setup.config.deterministic
        call = Call(number, request, prompt, sampling, self._parser, is_live)
        self._open.add(call)
        self.has_called = True
        self.limit_met = None
        self._retries = 0
        self._play.ask(call.turn)
        return call

    def count_tokens(self, request: ChatRequest) -> int:
        """Count the tokens of the prompt that a request would get. This is not a call."""
        limit = _MOST_COUNTED_CONTEXTS * self._sampling.total_limit
        prompt = self._prompt(self._with_system_prompt(request), limit)
        if prompt is None:
            raise ApiError(400, self._too_long(), "context_length_exceeded")
        return len(prompt)

    def unshown_fields(self, request: ChatRequest) -> set[str]:
        """Name the fields of a request's messages that the chat template does not show."""
        keys = {
            key
            for message in request.messages
            for key in message.keys() - _READ_KEYS
            if message[key] and (message["role"], key) != ("tool", "name")
        }
        template = self._parser.renderer.template
        return {f"messages.{key}" for key in keys if not template.shows_field(key)}

    def _with_system_prompt(self, request: ChatRequest) -> ChatRequest:
        text = self._play.task.renderer.data.system_prompt
        return replace(request, messages=with_system_prompt(request.messages, text))

    def _check_limits(self) -> None:
        # A client that hangs up on every call must come to an end too.
        lost = self.counts["agent/undelivered_replies"] // _LOST_REPLIES_PER_TURN
        most_calls = self._sampling.max_turns
        if self.history.exchanges + len(self._open) + lost >= most_calls:
            text = f"This episode has made its {most_calls} calls ({self._setup.key('max_turns')})."
            raise self._refusal("turns", text)
        if self._play.sampled >= self._sampling.response_limit:
            raise self._out_of_tokens()

    def _prompt(self, request: ChatRequest, limit: int) -> Prompt | None:
        """Return a request's prompt, or None if it has far more tokens than `limit`."""
        added = [{"content": instruction_of(request)}, request.prefill or {"content": ""}]
        if self.history.encoder.exceeds(request.messages + added, limit):
            return None
        try:
            prompt = prompt_of(request, self.history, self._parser)
        except (UserError, ValueError) as error:
            raise invalid(str(error)) from None
        if not prompt.context:
            raise invalid("The messages have no text.")
        return prompt

    def _too_long(self) -> str:
        key = self._setup.key("max_total_length")
        return (
            f"This model's maximum context length is {self._sampling.total_limit} tokens ({key}), "
            "and the messages leave no room for an answer."
        )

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
            ApiError: the episode has ended, or its other calls have used up its tokens.
        """
        if not self.is_open(call):
            raise ApiError(404, "This episode has ended.", "episode_ended")
        if len(call.turn.episode.sequence.tokens) == call.prompt_tokens:
            self._open.remove(call)
            raise self._out_of_tokens()
        return call.answer()

    def deliver(self, call: Call, answer: Answer) -> None:
        """Record that an agent has been sent a reply, so that the reply's tokens are trained."""
        call.record(self.history, answer)
        self._open.remove(call)
        if answer.finish == "length":
            self.has_cut_reply = True
            if answer.completion_tokens != call.request.max_tokens:  # so it was the run's limit
                self.limit_met = self.limit_met or "length"

    def is_open(self, call: Call) -> bool:
        return call in self._open

    def abandon(self, call: Call) -> None:
        """Cancel a request whose reply was not delivered whole.

        The tokens that a stream has sent are trained, since the agent may have acted on them.
        """
        if call not in self._open:
            return
        self._open.remove(call)
        if call.sent_tokens:
            call.record(self.history, None)
        else:
            self.counts["agent/undelivered_replies"] += 1
        call.turn.done.cancel()
        self._play.wake()
