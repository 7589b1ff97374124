"""Episodes with an environment class: each has an instance that is reset, stepped and closed."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from megarl.envs.environment import Instance
from megarl.envs.replies import Reply
from megarl.images import BadImage
from megarl.renderers.messages import as_openai, with_system_prompt
from megarl.renderers.turns import Turn
from megarl.rollout.turns import TurnRunner
from megarl.types import Episode, EpisodeId


class InstanceRunner(TurnRunner):
    counted = (*TurnRunner.counted, "partial/restarted_episodes")

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._instances: dict[EpisodeId, Instance] = {}
        self._closing: list[Future[str | None]] = []

    def collect(self, wait_s: float | None) -> None:
        super().collect(wait_s)
        for future in [future for future in self._closing if future.done()]:
            self._closing.remove(future)
            if failure := future.result():
                self._record(f"in close: {failure}")

    def prepare_save(self) -> None:
        super().prepare_save()
        saving = {id: instance.save() for id, instance in self._instances.items()}
        for id, future in saving.items():
            state = future.result()
            self._episode(id).environment = state if isinstance(state, bytes) else None

    def resume(self) -> None:
        """An episode whose instance was not saved, or does not load, starts again."""
        super().resume()
        ids = [id for group in self.groups for id in self._ids(group)]
        loading = {}
        for id in ids:
            episode = self._episode(id)
            if episode.finish is None and episode.environment:
                self._instances[id] = self.environment.instance()
                loading[id] = self._instances[id].restore(episode.environment)
        for id in ids:
            if self._episode(id).finish is None and (id not in loading or loading[id].result()):
                self._close(id)
                self._restart(id)

    def _play(self, id: EpisodeId, episode: Episode) -> None:
        if id not in self._instances:
            self._instances[id] = self.environment.instance()
            row, limit = self.prompts.row(id[0]), self.sampling.prompt_limit
            self._wait(id, self._instances[id].reset(row.columns, limit), partial(self._open, id))
            return
        super()._play(id, episode)
        self._close_if_finished(id)

    def _open(self, id: EpisodeId, reply: Reply) -> None:
        episode, row, limit = self._episode(id), self.prompts.row(id[0]), self.sampling.prompt_limit
        failure, episode.tools = reply.failure, reply.tools
        own = with_system_prompt(reply.messages or [], self.task.renderer.data.system_prompt)
        too_long = f"reset gave a prompt of over {limit} tokens (data.max_prompt_length)"
        if reply.is_too_long or self._encoder.exceeds(own, limit):
            failure = too_long
        elif not failure and not (own or row.messages):
            failure = f"reset returned no messages, and {row.where} has no prompt"
        elif not failure and (own or reply.tools):
            tokens = self._encoder.opening(own or row.messages, self._tools(id))
            try:
                tokens, images = self._encoder.with_images(tokens, own or row.messages)
            except BadImage as error:
                failure = f"in reset's messages: {error}"
            else:
                failure = too_long if len(tokens) > limit else None
            if not failure:
                images = [replace(image, is_data=not own) for image in images]
                episode.opening = own
                episode.sequences = Episode.from_prompt(tokens, images).sequences
        if failure:
            episode.finish = "failure"
            self._close(id)
            self._record(failure)

    def _end_turn(self, id: EpisodeId, episode: Episode) -> None:
        turn = self._read_turn(id, episode)
        self.counts["tools/errors"] += len(turn.calls) - len(turn.message.get("tool_calls", ()))
        stepped = self._instances[id].step(as_openai(turn.message))
        self._wait(id, stepped, partial(self._stepped, id, turn))

    def _stepped(self, id: EpisodeId, turn: Turn, reply: Reply) -> None:
        episode = self._episode(id)
        episode.rewards.append(reply.reward)
        episode.extras |= reply.extras
        self._observe(id, turn.message, turn.message.get("tool_calls", ()), reply)
        self._close_if_finished(id)

    def _close_if_finished(self, id: EpisodeId) -> None:
        if self._episode(id).finish:
            self._close(id)

    def _close(self, id: EpisodeId) -> None:
        """Nothing waits for it. Instances that are open at the run's end close in their process."""
        if instance := self._instances.pop(id, None):
            self._episode(id).environment = None
            self._closing.append(instance.close())
