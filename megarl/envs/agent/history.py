"""Joins an agent's chat requests and the model's replies into token sequences for training.

A call that extends an earlier one continues its exact tokens. One that rewrites history starts
another sequence. Each sampled token is trained once, in the context that it was sampled in, and a
conversation is stored once, however many calls it has grown over.
"""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

from megarl.renderers.chat import Tools
from megarl.renderers.messages import Message, Messages, answering
from megarl.renderers.observations import ObservationEncoder
from megarl.types import NOT_SAMPLED, Episode, PlacedImage, Sequence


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
    # Where the tokens of a conversation end, by the digests of its messages and its tools.
    _ends: dict[tuple[bytes, bytes], tuple[Sequence, int]] = field(default_factory=dict)
    _cache_version: int | None = None

    def context(self, messages: Messages, tools: Tools) -> tuple[list[int], list[PlacedImage]]:
        """Return the prompt tokens for an agent's chat request, and the images among them."""
        digests = _prefix_digests(messages)
        tools_digest = _digest(tools)
        # A call that ends with an earlier reply is continued too, with a new turn.
        for count in range(len(messages), 0, -1):
            found = self._ends.get((digests[count - 1], tools_digest))
            if found:
                return self._continued(*found, messages[count - 1], messages[count:], tools)
        tokens = self.encoder.opening(messages, tools, self.template_kwargs, new_turn=True)
        return self.encoder.with_images(tokens, messages)

    def _continued(
        self, sequence: Sequence, end: int, reply: Message, new: Messages, tools: Tools
    ) -> tuple[list[int], list[PlacedImage]]:
        calls = reply.get("tool_calls", ())
        new = answering(calls, new)
        tokens = self.encoder.observation(
            new, sequence.tokens[end - 1], calls, tools, self.template_kwargs
        )
        tokens, images = self.encoder.with_images(tokens, new, end)
        earlier_images = [image for image in sequence.images if image.start < end]
        return sequence.tokens[:end] + tokens, earlier_images + images

    def add(self, messages: Messages, tools: Tools, reply: Message, turn: Episode) -> None:
        """Record an agent's chat request and the model's reply that the agent has received.

        Args:
            turn: has one sequence, which is the call's context and then the sampled tokens.
        """
        sequence = merge(self.sequences, turn.sequence)
        digests = _prefix_digests([*messages, reply])
        self._ends[digests[-1], _digest(tools)] = sequence, len(sequence.tokens)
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
    sequence.routes = turn.routes
    sequence.images = turn.images
    return sequence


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

    Clients trim a reply, drop its reasoning, and add fields of their own.
    """
    text = message["content"]
    if message["role"] == "assistant":
        text = text.strip()
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return _as_json([message["role"], text, calls, message.get("images")])


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(_as_json(value), digest_size=16).digest()


def _as_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()
