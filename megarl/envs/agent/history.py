"""Joins an agent's chat requests and the model's replies into token sequences for training.

A call that extends an earlier one continues its exact tokens. One that rewrites history starts
another sequence. Each sampled token is trained once, in the context that it was sampled in, and a
conversation is stored once, however many calls it has grown over.
"""

import hashlib
import itertools
import json
import operator
from dataclasses import dataclass, field
from typing import Any

from megarl.renderers.chat import Tools
from megarl.renderers.messages import BEGUN, Message, Messages, answering
from megarl.renderers.observations import ObservationEncoder
from megarl.renderers.reasoning import THINK, reasoning_and_text
from megarl.types import NOT_SAMPLED, Episode, PlacedImage, Sequence

_JSON = json.JSONEncoder(sort_keys=True, default=str)  # json.dumps would make one for each call


@dataclass(frozen=True)
class PlacedReply:
    """Says where the tokens of a reply stand: from `start` to before `end` in a sequence.

    Attributes:
        instruction: what its request had the model told about its output format and tools.
    """

    message: Message
    sequence: Sequence
    start: int
    end: int
    instruction: str

    @property
    def images(self) -> list[PlacedImage]:
        """Return the images that come before the reply."""
        return [image for image in self.sequence.images if image.start < self.end]


@dataclass
class History:
    """A history holds all that one agent has asked and been answered, as messages and tokens.

    Attributes:
        template_kwargs: the row's own arguments for the chat template.
        exchanges: the number of replies that have been delivered.
    """

    encoder: ObservationEncoder
    template_kwargs: dict[str, Any] | None = None
    sequences: list[Sequence] = field(default_factory=list)
    exchanges: int = 0
    _opening: Messages = field(default_factory=list)
    _later_messages: Messages = field(default_factory=list)
    _seen: set[bytes] = field(default_factory=set)  # digests of every start of a conversation
    # The replies that end a conversation, by the digests of its messages and its tools.
    _replies: dict[tuple[bytes, bytes], list[PlacedReply]] = field(default_factory=dict)
    _cache_version: int | None = None

    def context(
        self, messages: Messages, tools: Tools, instruction: str = ""
    ) -> tuple[list[int], list[PlacedImage]]:
        """Return the prompt tokens for an agent's chat request, and the images among them.

        Args:
            instruction: is said to the model after the messages. At the start it would change the
                tokens of earlier calls.
        """
        digests = _prefix_digests(messages)
        tools_digest = _tools_digest(tools)
        # A call that ends with an earlier reply is continued too, with a new turn.
        for count in range(len(messages), 0, -1):
            replies = self._replies.get((digests[count - 1], tools_digest))
            if replies:
                reply = _closest(replies, messages[count - 1])
                if instruction == reply.instruction and messages[-1]["role"] == "tool":
                    instruction = ""  # a tool loop hears it once
                new = _instructed(messages[count:], instruction)
                return self._continued(reply, messages[count - 1], new, tools)
        messages = _instructed(messages, instruction)
        tokens = self.encoder.opening(messages, tools, self.template_kwargs, new_turn=True)
        return self.encoder.with_images(tokens, messages)

    def find(self, messages: Messages, tools: Tools) -> PlacedReply | None:
        """Return the earlier reply that a conversation ends with, if it ends with one."""
        replies = self._replies.get((_prefix_digests(messages)[-1], _tools_digest(tools)))
        return _closest(replies, messages[-1]) if replies else None

    def _continued(
        self, reply: PlacedReply, sent_back: Message, new: Messages, tools: Tools
    ) -> tuple[list[int], list[PlacedImage]]:
        earlier = reply.sequence.tokens[: reply.end]
        calls = sent_back.get("tool_calls", ())
        new = answering(calls, new)
        tokens = self.encoder.observation(new, earlier[-1], calls, tools, self.template_kwargs)
        tokens, images = self.encoder.with_images(tokens, new, reply.end)
        return earlier + tokens, reply.images + images

    def add(
        self,
        messages: Messages,
        tools: Tools,
        reply: Message,
        turn: Episode,
        instruction: str = "",
        start: int | None = None,
    ) -> None:
        """Record an agent's chat request and the model's reply that the agent has received.

        Args:
            turn: has one sequence, which is the call's prompt and then the sampled tokens.
            start: where the reply starts, if the prompt has begun it.
        """
        sequence = merge(self.sequences, turn.sequence)
        digests = _prefix_digests([*messages, reply])
        start = start or turn.sequence.prompt_length
        placed = PlacedReply(reply, sequence, start, len(sequence.tokens), instruction)
        if BEGUN in reply:
            self._drop_earlier_part(placed)
        self._replies.setdefault((digests[-1], _tools_digest(tools)), []).append(placed)
        if self.exchanges:
            pairs = zip(messages, digests, strict=False)
            self._later_messages += [each for each, digest in pairs if digest not in self._seen]
        else:
            self._opening = messages
        self._later_messages.append(reply)
        self._seen.update(digests)
        self.exchanges += 1
        if self._cache_version is None or turn.cache_version < self._cache_version:
            self._cache_version = turn.cache_version

    def _drop_earlier_part(self, whole: PlacedReply) -> None:
        """Take a cut reply out of the messages, once a later call has continued that very turn."""
        for reply in itertools.chain.from_iterable(self._replies.values()):
            if reply.sequence is whole.sequence and reply.start == whole.start:
                whole.message[BEGUN] = min(whole.message[BEGUN], reply.message.get(BEGUN, 0))
                self._later_messages = [m for m in self._later_messages if m is not reply.message]

    def write_into(self, episode: Episode) -> None:
        """Write an agent's token sequences and messages into its episode, each message once."""
        if self._cache_version is None:
            return
        episode.sequences = self.sequences
        episode.cache_version = self._cache_version
        episode.opening = self._opening
        episode.messages = self._later_messages[:-1]
        episode.last_message = self._later_messages[-1]


def merge(sequences: list[Sequence], turn: Sequence) -> Sequence:
    """Append a turn to the longest of the sequences that its context starts with, or to a new one.

    Returns the sequence that now ends with the turn.
    """
    start = turn.prompt_length

    def is_prefix(sequence: Sequence) -> bool:
        length = len(sequence.tokens)
        if length > start or sequence.tokens != turn.tokens[:length]:
            return False
        return sequence.images == [image for image in turn.images if image.start < length]

    sequence = max(filter(is_prefix, sequences), key=lambda each: len(each.tokens), default=None)
    if sequence is None:
        sequence = Sequence([], [])
        sequences.append(sequence)
    context = turn.tokens[len(sequence.tokens) : start]
    sequence.extend(context, [0.0] * len(context), NOT_SAMPLED)
    sequence.tokens += turn.tokens[start:]
    sequence.loss_mask += turn.loss_mask[start:]
    sequence.logprobs += turn.logprobs[start:]
    sequence.versions += turn.versions[start:]
    if turn.routes is not None:  # a stream that its client has left has none
        sequence.routes = turn.routes
    sequence.images = turn.images
    return sequence


def _instructed(messages: Messages, instruction: str) -> Messages:
    """Append an instruction to the user's last message, or else as a message of its own."""
    if not instruction:
        return messages
    if not messages or messages[-1]["role"] != "user":
        return [*messages, {"role": "user", "content": instruction}]
    last = messages[-1]
    return [*messages[:-1], last | {"content": f"{last['content']}\n\n{instruction}"}]


def _closest(replies: list[PlacedReply], sent_back: Message) -> PlacedReply:
    """Tell apart replies that say the same by what else a client has kept. Ties go to the last."""
    if len(replies) == 1:
        return replies[0]

    def details(message: Message) -> list[Any]:
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        return [ids, reasoning_and_text(message)[0].strip(), message["content"]]

    def matches(reply: PlacedReply) -> list[bool]:
        return list(map(operator.eq, details(reply.message), details(sent_back)))

    return max(reversed(replies), key=matches)


def _prefix_digests(messages: Messages) -> list[bytes]:
    """Return for each message a digest of the conversation up to and including it."""
    running = hashlib.blake2b(digest_size=16)
    digests = []
    for message in messages:
        running.update(_meaning(message))
        digests.append(running.digest())
    return digests


def _meaning(message: Message) -> bytes:
    """Return the parts of a message that a client does not change when it sends it back.

    Clients trim a reply, drop its reasoning or write it into the text, and add fields of their own.
    """
    text = message["content"]
    if message["role"] == "assistant":
        text = text.rpartition(THINK.close)[2].strip()
    calls = [call["function"] for call in message.get("tool_calls", ())]
    if calls:  # JavaScript sends 1.0 back as 1
        calls = json.loads(_as_json(calls), parse_float=_whole_if_possible)
    return _as_json([message["role"], text, calls, message.get("images")])


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _tools_digest(tools: Tools) -> bytes:
    """Return a digest of what all protocols can say of a tool."""
    keys = ("name", "description", "parameters")
    return digest_of([[tool["function"].get(key) or None for key in keys] for tool in tools or ()])


def digest_of(value: Any) -> bytes:
    """Return a digest of a JSON value, in which the order of keys does not matter."""
    return hashlib.blake2b(_as_json(value), digest_size=16).digest()


def _as_json(value: Any) -> bytes:
    return _JSON.encode(value).encode()
