"""Converts the model turns that environments ask for into engine requests, within token limits.

A turn may take several requests, since partial rollout can stop it for an update. `absorb` makes
the loss mask: the tokens that it appends through `Sequence.extend` are the trained ones.
"""

import math
from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import replace

from megarl.envs.play import Play, TurnRequest
from megarl.rollout.replica import Delta, Request
from megarl.rollout.running import OpenTurn, RunningEpisode


class TurnServer:
    """A turn server keeps one replica's engine requests, and appends their tokens to the episodes.

    Args:
        counts: the step's metrics, to which it adds the tokens that were prefilled again.
        budget_steps: in partial rollout's `budget` mode, the number of steps over which an
            episode's tokens are spread. Otherwise 0.
        keep_kv: an unfinished episode keeps its KV cache across an update.

    Attributes:
        version: the policy version that is sampling.
        open: the turn that each unfinished request extends, by request id.
        unsent: those requests that the engine has not been given yet.
        ended: the number of requests that have ended or been withdrawn so far.
    """

    def __init__(self, counts: Counter[str], budget_steps: int, keep_kv: bool) -> None:
        self.version = 0
        self._counts = counts
        self._budget_steps = budget_steps
        self._keep_kv = keep_kv
        self.open: dict[str, tuple[RunningEpisode, OpenTurn]] = {}
        self.unsent: dict[str, Request] = {}
        self.ended = 0
        self._cancelled: list[str] = []

    @property
    def is_decoding(self) -> bool:
        return bool(self.open)

    def take_requests(self, ids: Iterable[str] | None = None) -> list[Request]:
        """Return the unsent requests with these ids, or all of them, and count them as sent."""
        return [self.unsent.pop(id) for id in list(self.unsent if ids is None else ids)]

    def is_in_engine(self, running: RunningEpisode) -> bool:
        """Tell whether the engine has been given any of an episode's unfinished requests."""
        return any(turn.engine_id and turn.engine_id not in self.unsent for turn in running.turns)

    def take_cancelled(self) -> list[str]:
        cancelled = self._cancelled
        self._cancelled = []
        return cancelled

    def serve(self, running: RunningEpisode, may_sample: bool, capped: bool) -> None:
        """Complete an episode's turns that have ended, and ask the engine to extend the others.

        Args:
            may_sample: the episode's group takes part in the current rollout.
            capped: the step's token budget applies to it.
        """
        play = running.play
        has_new_turns = bool(play.inbox)
        while play.inbox:
            running.turns.append(OpenTurn(play.inbox.popleft()))
            running.idle_s = 0.0
        for turn in list(running.turns):
            if self._complete_if_ended(play, turn):
                running.turns.remove(turn)
        if not (may_sample and running.turns):
            return

        # Turns that run side by side share the episode's tokens. If earlier ones hold them all,
        # those are asked again for less, and their seeds give the same tokens once more. A turn
        # that streams has its tokens already, and goes on after them.
        if has_new_turns and self._unclaimed_tokens(running, capped) <= 0:
            for turn in running.turns:
                self._cancel(turn)
        unclaimed = self._unclaimed_tokens(running, capped)
        waiting = [turn for turn in running.turns if turn.engine_id is None]
        for number, turn in enumerate(waiting):
            share = math.ceil(unclaimed / (len(waiting) - number))
            allowed = min(share, _tokens_wanted(play, turn.request))
            if allowed > 0:
                self._request(running, turn, allowed)
                unclaimed -= allowed

    def absorb(self, deltas: Iterable[Delta]) -> list[RunningEpisode]:
        """Append the engine's new tokens, and return the episodes whose requests have ended."""
        ended = []
        for delta in deltas:
            running, turn = self.open[delta.id]
            sequence = turn.request.episode.sequence
            sequence.extend(delta.tokens, delta.logprobs, self.version)
            # Of all its tokens: a prefill routes old ones anew, and the next ones attend to that.
            sequence.routes = delta.routes
            running.play.sampled += len(delta.tokens)
            running.sampled_by_version[self.version] += len(delta.tokens)
            turn.granted -= len(delta.tokens)
            if turn.request.on_tokens:
                turn.request.on_tokens(delta.tokens)
            if turn.prefill:
                self._counts["reprefill"] += turn.prefill - delta.cached_tokens
                turn.prefill = 0
            if turn.computed:
                self._counts["earlier_turns"] += max(turn.computed - delta.cached_tokens, 0)
                turn.computed = 0
            if delta.finish is not None:
                self._forget(turn)
                ended.append(running)
        return ended

    def release(self, kept: Container[str]) -> list[str]:
        """Drop all engine requests except those in `kept`, and return the ids to abort in vLLM."""
        unsent = {request.id for request in self.take_requests()}
        ids = [id for id in self.open if id in unsent or id not in kept]
        for id in ids:
            self._forget(self.open[id][1])
        return [id for id in ids if id not in unsent]

    def cancel_all(self, running: RunningEpisode) -> None:
        """End the requests of an episode that is over, and discard their tokens."""
        for turn in running.turns:
            self._cancel(turn)

    def _complete_if_ended(self, play: Play, turn: OpenTurn) -> bool:
        """Notify the environment if a model turn that it requested has ended, and say if it has."""
        request = turn.request
        if request.done.cancelled():
            self._cancel(turn)
            return True
        if turn.engine_id:
            return False
        if request.sampling.has_ended_turn(play.id, request.episode, play.task.renderer.decode):
            finish = "stop"
        elif play.sampled >= request.sampling.response_limit or _tokens_wanted(play, request) <= 0:
            finish = "length"
        else:
            return False
        if request.done.set_running_or_notify_cancel():
            request.done.set_result(finish)
        return True

    def _unclaimed_tokens(self, running: RunningEpisode, capped: bool) -> int:
        """Count the tokens left in an episode's budget, less those granted to open requests."""
        limit = running.play.task.sampling.response_limit
        left = limit - running.play.sampled
        if capped and self._budget_steps:
            step_budget = math.ceil(limit / self._budget_steps)
            left = min(left, step_budget - running.sampled_by_version[self.version])
        return left - sum(turn.granted for turn in running.turns)

    def _request(self, running: RunningEpisode, turn: OpenTurn, max_tokens: int) -> None:
        episode = turn.request.episode
        sequence = episode.sequence
        has_tokens = bool(running.play.sampled and episode.sampled)
        ran_in_this_step = has_tokens and self.version in sequence.versions
        # With keep_kv, its earlier KV blocks are in the prefix cache under their old version.
        finds_kept_blocks = ran_in_this_step or (self._budget_steps and has_tokens)
        if not (self._keep_kv and finds_kept_blocks and episode.cache_version >= 0):
            episode.cache_version = self.version

        request = turn.request.sampling.request(running.play.id, episode, max_tokens)
        if turn.request.on_tokens:
            request = replace(request, streams=True)
        self.unsent[request.id] = request
        self.open[request.id] = running, turn
        turn.engine_id = request.id
        turn.granted = max_tokens
        is_in_mid_turn = sequence.loss_mask[-1]
        if is_in_mid_turn or (has_tokens and not ran_in_this_step):
            turn.prefill = len(sequence.tokens)
        elif ran_in_this_step:  # the latest sampled token was never the engine's input
            turn.computed = len(sequence.tokens) - sequence.loss_mask[::-1].index(1) - 1

    def _cancel(self, turn: OpenTurn) -> None:
        if turn.engine_id is None:
            return
        if self.unsent.pop(turn.engine_id, None) is None:
            self._cancelled.append(turn.engine_id)
        self._forget(turn)

    def _forget(self, turn: OpenTurn) -> None:
        assert turn.engine_id
        del self.open[turn.engine_id]
        self.ended += 1
        turn.engine_id = None
        turn.granted = 0
        turn.prefill = 0
        turn.computed = 0


def _tokens_wanted(play: Play, request: TurnRequest) -> int:
    """Count the tokens that one model turn may still sample under its own length limits."""
    wanted = request.sampling.remaining(play.id, request.episode)
    if request.max_tokens is None:
        return wanted
    return min(wanted, request.max_tokens - len(request.episode.sequence.last_turn))
