"""Episodes of several turns, with tools or an environment function between them.

`_observe` appends the environment's tokens, which the loss masks out.
"""

from collections.abc import Sequence
from functools import partial

from megarl.data.prompts import Prompts
from megarl.envs.replies import Reply
from megarl.images import BadImage
from megarl.renderers.chat import Tools
from megarl.renderers.messages import Message, Messages, answering
from megarl.renderers.observations import ObservationEncoder
from megarl.renderers.pictures import without_images
from megarl.renderers.turns import Turn, TurnParser
from megarl.rollout import scoring
from megarl.rollout.episodes import EpisodeRunner, Task
from megarl.rollout.sampling import Sampling
from megarl.types import NOT_SAMPLED, Episode, EpisodeId


class TurnRunner(EpisodeRunner):
    counted: tuple[str, ...] = ("tools/errors", "tools/failures")

    def __init__(
        self,
        prompts: Prompts,
        task: Task,
        sampling: Sampling,
        parser: TurnParser,
        encoder: ObservationEncoder,
    ) -> None:
        super().__init__(prompts, task, sampling)
        assert task.environment
        self.environment, self._parser, self._encoder = task.environment, parser, encoder

    def prepare_save(self) -> None:
        """Let the running calls end and keep what they say, or they would run again."""
        for id in [id for id in self._waiting if self._episode(id).finish is None]:
            self._receive(id)

    def _end_turn(self, id: EpisodeId, episode: Episode) -> None:
        row, text = self.prompts.row(id[0]), self._parser.text(episode.sequence.last_turn)
        message, calls = {"role": "assistant", "content": text}, []
        if not self.environment.has_tools:
            messages = scoring.conversation(row, episode, text)
            future = self.environment.ask_function(messages, row.extra_info)
        elif calls := self._read_turn(id, episode).calls:
            future = self.environment.run_tools(calls, self._parser.example)
        else:
            episode.finish = "stop"
            self._record(None)
            return
        self._wait(id, future, partial(self._observe, id, message, calls))

    def _tools(self, id: EpisodeId) -> Tools:
        return self._episode(id).tools or self.prompts.row(id[0]).tools or self.task.renderer.tools

    def _read_turn(self, id: EpisodeId, episode: Episode) -> Turn:
        turn, tokens = episode.sequence.last_turn, episode.sequence.tokens
        return self._parser.parse(tokens[: -len(turn)], self._parser.text(turn), self._tools(id))

    def _record(self, failure: str | None) -> None:
        self.counts["tools/failures"] += failure is not None
        self.environment.failure_rate.record(failure, self._episodes_per_step)

    def _observe(
        self, id: EpisodeId, message: Message, calls: Sequence[Message], reply: Reply
    ) -> None:
        """Append the reply, unless it hits a limit: an episode ends with the model's turn."""
        episode, limit = self._episode(id), self.sampling.observation_limit
        self.counts["tools/errors"] += reply.errors
        failure = reply.failure
        if reply.messages is None:
            episode.finish = "failure" if failure else "stop"
        elif reply.is_too_long or self._encoder.exceeds(reply.messages, limit):
            episode.finish = self.sampling.limit_met(episode, limit + 1)
        else:
            try:
                self._append(id, message, calls, answering(calls, reply.messages))
            except BadImage as error:
                episode.finish, failure = "failure", f"in its reply: {error}"
        self._record(failure)

    def _append(
        self, id: EpisodeId, message: Message, calls: Sequence[Message], messages: Messages
    ) -> None:
        sequence = (episode := self._episode(id)).sequence
        if self.environment.has_tools and not self.task.renderer.reads_images:
            messages = [without_images(message, "[image]") for message in messages]
        tokens = self._encoder.observation(messages, sequence.tokens[-1], calls, self._tools(id))
        tokens, images = self._encoder.with_images(tokens, messages, len(sequence.tokens))
        episode.finish = self.sampling.limit_met(episode, len(tokens))
        if episode.finish is None:
            episode.messages += [message, *messages]
            sequence.extend(tokens, [0.0] * len(tokens), NOT_SAMPLED)
            sequence.images += images
