"""Holds the limits on an episode, and makes the engine request that continues it."""

import hashlib
import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megarl.config import RolloutConfig
from megarl.config.lengths import LengthLimits
from megarl.rollout.replica import Request
from megarl.rollout.stop_strings import Decode, StopStrings
from megarl.types import Episode, EpisodeId

if TYPE_CHECKING:
    from megarl.envs.base import Environment
    from megarl.renderers.chat import Renderer

_request_numbers = itertools.count()


@dataclass(frozen=True)
class Sampling:
    """Holds the sampling settings and the token limits of one task's episodes."""

    n: int  # episodes for each prompt
    temperature: float
    response_limit: int
    total_limit: int
    stop_ids: tuple[int, ...]
    seed: int
    max_turns: int = 1
    observation_limit: int = 0
    stop: tuple[str, ...] = ()  # strings that end a turn
    prompt_limit: int = 0  # for an environment class's opening messages
    top_k: int = 0
    top_p: float = 1.0
    has_row_prompts: bool = True  # false if an environment or an agent writes them

    def longest_sequence(self, prompt_length: int) -> int:
        """Return the most tokens that a sequence can have, given the longest prompt of any row."""
        if not self.has_row_prompts:
            return self.total_limit
        observations = (self.max_turns - 1) * self.observation_limit
        return min(prompt_length + self.response_limit + observations, self.total_limit)

    def remaining(self, id: EpisodeId, episode: Episode) -> int:
        """Count the tokens that may still be sampled into an episode's last sequence."""
        room = self.total_limit - len(episode.sequence.tokens)
        return min(self.response_limit - episode.sampled, room)

    def has_ended_turn(self, id: EpisodeId, episode: Episode, decode: Decode) -> bool:
        """Tell whether the model's latest token is a stop token, or completes a stop string."""
        sequence = episode.sequence
        if not sequence.loss_mask[-1]:
            return False
        if sequence.tokens[-1] in self.stop_ids:
            return True
        return bool(self.stop) and StopStrings(self.stop, sequence.last_turn).is_met(decode)

    def limit_met(self, episode: Episode, observation: int) -> str | None:
        """Name the limit, if any, that forbids another turn after `observation` more tokens."""
        if episode.turns >= self.max_turns:
            return "turns"
        if observation > self.observation_limit:
            return "observation"
        is_full = len(episode.sequence.tokens) + observation >= self.total_limit
        return "length" if is_full or episode.sampled >= self.response_limit else None

    def request(self, id: EpisodeId, episode: Episode, max_tokens: int) -> Request:
        """Make the engine request that extends an episode's last sequence."""
        return Request(
            f"{next(_request_numbers):012d}",  # fixed width, so that all ranks sort them alike
            list(episode.sequence.tokens),
            max_tokens,
            self.temperature,
            self.stop_ids,
            self.request_seed(id, episode),
            episode.cache_version,
            StopStrings(self.stop, episode.sequence.last_turn) if self.stop else None,
            self.top_k,
            self.top_p,
            tuple(episode.sequence.images),
        )

    def request_seed(self, id: EpisodeId, episode: Episode) -> int:
        """Derive a request's seed from the run's seed, the episode and its length so far.

        So neither the layout nor the clock matters. Resumed runs rely on this exact formula.
        """
        identity = repr((self.seed, *id, len(episode.sequence.tokens))).encode()
        return int.from_bytes(hashlib.blake2b(identity, digest_size=7).digest())


def make_sampling(
    config: RolloutConfig,
    limits: LengthLimits,
    renderer: "Renderer",
    environment: "Environment",
    seed: int,
) -> Sampling:
    """Gather a task's sampling settings for training. Validation replaces some of them."""
    return Sampling(
        config.n,
        config.temperature,
        limits.response,
        limits.total,
        renderer.stop_ids,
        seed,
        max_turns=config.max_turns if environment.has_turns else 1,
        observation_limit=config.max_observation_length,
        stop=tuple(config.stop),
        prompt_limit=limits.prompt,
        top_k=max(config.top_k, 0),
        top_p=config.top_p,
        has_row_prompts=not environment.writes_prompt,
    )
