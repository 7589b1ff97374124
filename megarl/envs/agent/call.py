"""A call is one chat request of an agent, from its admission until its reply has been sent."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from megarl.envs.agent.history import History
from megarl.envs.agent.prompts import Prompt, instruction_of
from megarl.envs.agent.protocols.base import Answer, ChatRequest, Kind
from megarl.envs.play import TurnRequest
from megarl.renderers.incremental import IncrementalParser
from megarl.renderers.messages import BEGUN, Message
from megarl.renderers.turns import Turn, TurnParser
from megarl.types import Episode

if TYPE_CHECKING:
    from megarl.rollout.sampling import Sampling

Deltas = list[tuple[Kind, str]]


class Call:
    """Reads the turn that the policy samples for a request, as the reply that the agent gets.

    Args:
        number: counts the episode's calls.
        is_live: the reply is read while it is being sampled.

    Attributes:
        has_tokens: is set when a live call has got tokens that `take_deltas` has not seen.
        sent_tokens: the number of sampled tokens that the deltas so far stand for.
        is_connected: tells whether the client is still there. Whoever sends the reply sets it.
    """

    def __init__(
        self,
        number: int,
        request: ChatRequest,
        prompt: Prompt,
        sampling: "Sampling",
        parser: TurnParser,
        is_live: bool,
    ) -> None:
        self.request = request
        self.prompt_tokens = len(prompt)
        episode = Episode.from_prompt(prompt.context + prompt.begun, prompt.images)
        self.turn = TurnRequest(episode, sampling, request.max_tokens)
        if is_live:
            self.turn.on_tokens = self._receive
        self.has_tokens = asyncio.Event()
        self.sent_tokens = 0
        self.is_connected: Callable[[], bool] = lambda: True
        self._loop = asyncio.get_running_loop()
        self._renderer = parser.renderer
        self._turn_start = len(prompt.context)
        tools = None if request.tool_choice == "none" else request.tools
        # A client that prefills a text with <think> joins the reply's text to that.
        prefilled = request.prefill["content"].lstrip() if request.prefill else ""
        reads_reasoning = not prefilled.startswith(parser.renderer.reasoning.open)
        self._parser = IncrementalParser(
            parser, prompt.context, prompt.begun, tools, request.stop, number, reads_reasoning
        )
        self._unread: deque[int] = deque()
        self._read_tokens = 0
        self._sent = Turn("")
        self._given = Turn("")  # the start of the turn, which the client has already
        if request.prefill:
            self._given, _ = self._parser.whole([])
            if not request.prefill["content"][-1:].isspace():  # clients trim a reply that was cut
                self._given.content = self._given.content.rstrip()

    def _receive(self, tokens: list[int]) -> None:
        """Take new tokens from the rollout loop, in its thread."""
        self._unread.extend(tokens)
        if not self.has_tokens.is_set():
            self._loop.call_soon_threadsafe(self.has_tokens.set)

    def take_deltas(self) -> Deltas:
        """Return the reasoning and text that have become certain, and count them as sent."""
        self.has_tokens.clear()
        tokens = [self._unread.popleft() for _ in range(len(self._unread))]
        if not tokens:
            return []
        self._read_tokens += len(tokens)
        deltas = self.deltas_up_to(self._reply(self._parser.add(tokens)))
        if deltas:
            self.sent_tokens = self._read_tokens
        return deltas

    def deltas_up_to(self, reply: Message) -> Deltas:
        """Return the reasoning and text of a reply that have not been sent, and count them so."""
        reasoning = reply.get("reasoning_content", "")[len(self._sent.reasoning) :]
        text = reply["content"][len(self._sent.content) :]
        self._sent = Turn(self._sent.content + text, self._sent.reasoning + reasoning)
        deltas: Deltas = [("reasoning", reasoning), ("text", text)]
        return [delta for delta in deltas if delta[1]]

    def answer(self) -> Answer:
        """Return the whole reply, once the turn has ended."""
        tokens = self.turn.episode.sequence.last_turn
        turn, stop_string = self._parser.whole(tokens)
        reply = self._reply(turn)
        if "tool_calls" in reply and not self.request.allows_parallel_calls:
            reply["tool_calls"] = reply["tool_calls"][:1]

        def count_reasoning() -> int:
            thought = reply.get("reasoning_content")
            return min(len(self._renderer.encode([thought])[0]), len(tokens)) if thought else 0

        finish = self.turn.done.result()
        return Answer(reply, finish, stop_string, self.prompt_tokens, len(tokens), count_reasoning)

    def _reply(self, turn: Turn) -> Message:
        """Return a turn as a message, without the part that the request has prefilled."""
        content = _after(self._given.content, turn.content)
        return Turn(content, _after(self._given.reasoning, turn.reasoning), turn.calls).message

    def record(self, history: History, answer: Answer | None) -> None:
        """Have the tokens that the agent was sent trained: the answer's, or else the deltas'."""
        request = self.request
        reply = answer.message if answer else self._sent.message
        if request.prefill:
            reasoning = self._given.reasoning + reply.get("reasoning_content", "")
            content = request.prefill["content"] + reply["content"]
            reply = Turn(content, reasoning, reply.get("tool_calls", [])).message
            reply[BEGUN] = len(request.prefill["content"])
        turn = self.turn.episode
        if not answer:  # the rollout loop may still be extending it
            turn = Episode([turn.sequence.head(self.prompt_tokens + self.sent_tokens)])
            turn.cache_version = self.turn.episode.cache_version
        instruction = instruction_of(request)
        history.add(request.messages, request.tools, reply, turn, instruction, self._turn_start)


def _after(given: str, text: str) -> str:
    return "" if given.startswith(text) else text.removeprefix(given)
