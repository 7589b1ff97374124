"""A user's class can be the environment, with one instance for each episode."""

import asyncio
import itertools
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from megarl.envs.base import OPEN_EPISODES, Environment
from megarl.envs.play import RESTARTED, EpisodeFailed, Play
from megarl.envs.replies import Reply, as_reply
from megarl.renderers.messages import Message, as_openai
from megarl.renderers.observations import MOST_CHARS_PER_TOKEN
from megarl.utils.errors import UserError
from megarl.workers import background
from megarl.workers.link import WorkerLink

if TYPE_CHECKING:
    from megarl.data.stream import Prompts

_instance_numbers = itertools.count()


class ClassEnvironment(Environment):
    """An instance of the class in `rollout.environment` is reset, stepped and then closed."""

    writes_prompt = True
    gives_reward = True
    most_open_episodes = OPEN_EPISODES
    counted = (*Environment.counted, RESTARTED)

    async def play(self, play: Play) -> None:
        instance = await self._restored(play)
        is_new = instance is None
        instance = instance or Instance(self)
        if self._description["is_saved"]:
            play.save = instance.save
        try:
            if is_new:
                await self._reset(play, instance)
            is_done = False
            while not is_done:
                await play.turn()
                is_done = await self._step(play, instance)
        finally:
            instance.close()

    async def _restored(self, play: Play) -> "Instance | None":
        """Load an episode's environment from its checkpoint, or else start the episode again."""
        state = play.episode.environment
        if state is None:
            return None
        play.episode.environment = None  # or the next checkpoint might hold it, out of date
        instance = Instance(self)
        if await play.wait(instance.restore(state)):
            return instance
        instance.close()
        play.start_again()
        return None

    async def _reset(self, play: Play, instance: "Instance") -> None:
        reply = await play.wait(instance.reset(play.row.record, play.task.sampling.prompt_limit))
        if reply.failure:
            raise EpisodeFailed(reply.failure)
        if reply.messages is None:
            raise play.prompt_too_long()
        play.begin(reply.messages, reply.tools)

    async def _step(self, play: Play, instance: "Instance") -> bool:
        """Hand the model's latest turn to the user's `step`, and tell whether the game is over."""
        turn = play.parsed_turn()
        readable_calls = turn.message.get("tool_calls", ())
        play.tally.counts["tools/errors"] += len(turn.calls) - len(readable_calls)
        reply = await play.wait(instance.step(as_openai(turn.message)))
        if reply.mistake:
            raise UserError(f"{self.key}: {reply.mistake}")
        if reply.failure:
            raise EpisodeFailed(reply.failure)
        play.episode.rewards.append(reply.reward)
        play.episode.extras |= reply.extras
        if not reply.is_done:
            play.observe(turn.message, reply.messages, readable_calls)
        return reply.is_done

    @property
    def _description(self) -> dict[str, Any]:
        assert self.workers
        description: dict[str, Any] = self.workers.description
        return description

    @property
    def fingerprint(self) -> str:
        return str(self._description["fingerprint"])

    def reads_calls(self, prompts: "Prompts | None") -> bool:
        rows = prompts.rows if prompts else ()
        return self._description["has_tools"] or any(row.tools for row in rows)


class Instance:
    """A proxy for one instance of a user's environment class, which lives in a worker process.

    Each method returns at once, and the calls run in the order in which they were made.
    """

    def __init__(self, environment: ClassEnvironment) -> None:
        assert environment.workers
        self._environment = environment
        self._workers = environment.workers
        self._number = next(_instance_numbers)
        self._link: WorkerLink | None = None
        self._one_at_a_time = asyncio.Lock()

    def reset(self, row: dict[str, Any], prompt_limit: int) -> Future[Reply]:
        most_chars = MOST_CHARS_PER_TOKEN * prompt_limit
        return background.submit(self._reply("reset", row=row, most_chars=most_chars))

    def step(self, message: Message) -> Future[Reply]:
        most_chars = self._environment.most_reply_chars
        return background.submit(self._reply("step", message=message, most_chars=most_chars))

    def save(self) -> Future[bytes | None]:
        """Pickle the user's environment for a checkpoint. The result is None if that fails."""

        async def save() -> bytes | None:
            state = await self._call("save")
            return state if isinstance(state, bytes) else None

        return background.submit(save())

    def restore(self, state: bytes) -> Future[bool]:
        """Load the user's environment from its pickle. The result tells whether that has worked."""

        async def restore() -> bool:
            return await self._call("restore", state=state) is None

        return background.submit(restore())

    def close(self) -> None:
        """Call the user's `close` method without waiting for it. A failure is counted later."""
        background.submit(self._close())

    async def _close(self) -> None:
        async with self._one_at_a_time:  # a `reset` may still be looking for its process
            link = self._link
        if link is None:
            return
        try:
            # The call that met the loss of the process has reported it.
            failure = None if link.ended.done() else await self._call("close")
        finally:
            link.release()
        if failure:
            self._environment.late_events.append(("tools/failures", f"in close: {failure}"))

    async def _reply(self, action: str, **arguments: Any) -> Reply:
        return as_reply(await self._call(action, **arguments))

    async def _call(self, action: str, **arguments: Any) -> Any:
        """Call an environment instance in its worker process. Return the result or an error."""
        async with self._one_at_a_time:
            if self._link is None:
                processes = self._environment.setup.config.episode_workers
                self._link = await self._workers.lease(processes)
            arguments |= {"action": action, "episode": self._number}
            return await self._link.call(arguments, *self._workers.timeout)
