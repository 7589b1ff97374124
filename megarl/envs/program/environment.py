"""Plays each episode with a new process of the user's program."""

import asyncio
import functools
import os
import sys
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import replace
from typing import TYPE_CHECKING

from megarl.config import RolloutConfig
from megarl.envs.agent.environment import AgentEnvironment
from megarl.envs.agent.session import Session
from megarl.envs.base import Setup
from megarl.envs.fingerprint import command_fingerprint
from megarl.envs.play import EpisodeFailed, Play
from megarl.envs.program import rows, variables
from megarl.envs.program.host import GRACE_S, Ending, ProgramHost
from megarl.envs.replies import Reply, as_reply
from megarl.utils.command import Command
from megarl.utils.secrets import hide_secrets
from megarl.workers import background
from megarl.workers.link import WorkerLink
from megarl.workers.pool import Workers

if TYPE_CHECKING:
    from megarl.data.store import Row

_PROGRAMS_PER_CORE = 4  # so that all of them start within the time-out, even if importing is slow
_MOST_PROGRAMS_BY_DEFAULT = 64
_MOST_LOG_BYTES = 64 * 2**20
_SHOWN_CHARS = {"standard output": 300, "standard error": 2000}
_ENDING_TIMEOUT_S = 60.0
_PAUSE_AFTER_SIGNAL_S = 1.0


class _Interrupted(EpisodeFailed):
    """A signal to the whole job has reached the program, so its outcome says nothing."""


class ProgramEnvironment(AgentEnvironment):
    """The program in `rollout.agent_command` runs once for each episode, and prints its reward."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert setup.config.agent_command
        self.most_running_episodes = _most_programs(setup.config)
        self._command = Command.read(self.key, setup.config.agent_command).located(self.key)
        self._variables = variables.inherited(self._command)
        self._folder = os.getcwd()
        self._fingerprint = command_fingerprint(self._command)

    @staticmethod
    def open_workers(setup: Setup) -> Workers:
        workers = setup.workers("agent_command", ProgramHost, cleans_up=True)
        workers.grace_s = GRACE_S
        workers.most_log_bytes = _MOST_LOG_BYTES
        return workers

    @property
    def fingerprint(self) -> str:
        return self._fingerprint

    def check(self) -> None:
        super().check()
        names = variables.withheld(self._command)
        if names and self.setup.speaks:
            print(
                f"note: {self.key} does not get {', '.join(names)}, so that it bills no account by "
                "mistake. To pass one on, begin the command with NAME=${oc.env:NAME}.",
                file=sys.stderr,
            )

    def check_rows(self, given: Iterable["Row"]) -> None:
        for row in given:
            rows.plain_columns(row, self.key)

    async def play(self, play: Play) -> str | None:
        try:
            return await super().play(play)
        except _Interrupted:
            # The job is about to save and stop, and then this episode is among the unfinished.
            await play.wait_while_active(Future(), _PAUSE_AFTER_SIGNAL_S)
            play.start_again()
            return await super().play(play)

    async def run_agent(self, play: Play, session: Session) -> Reply:
        """Run the program until it ends or is stopped, and wait until its processes are gone."""
        assert self.workers
        row = rows.json_line(play.row, self.key)
        # With no limit on their number, each episode gets a worker process to itself.
        link = await play.wait(background.submit(self.workers.lease(sys.maxsize)))
        try:
            reply = await self.serve(play, session, functools.partial(self._start, link, row))
        finally:  # also if the episode is given up
            pending = background.submit(self._end(link, play))
        ending = await play.wait(pending)
        if ending.was_signalled:
            raise _Interrupted("it was interrupted twice by a signal to its parent process")
        if reply.failure:
            return replace(reply, failure=reply.failure + _last_words(ending))
        return reply

    def _start(self, link: WorkerLink, row: bytes, base_url: str) -> asyncio.Future[Reply]:
        arguments = {
            "action": "run",
            "words": self._command.words,
            "variables": self._variables | variables.of_episode(base_url) | self._command.variables,
            "folder": self._folder,
            "row": row,
        }

        async def run() -> Reply:
            return as_reply(await link.call(arguments, None, ""))

        # Cancelling the call would cost the worker, which has yet to say what the program printed.
        return asyncio.shield(run())

    async def _end(self, link: WorkerLink, play: Play) -> Ending:
        """End whatever is left of an episode's program, and write its output to the log."""
        assert self.workers
        answer = await link.call({"action": "end"}, _ENDING_TIMEOUT_S, "")
        ending = answer if isinstance(answer, Ending) else Ending()
        if not ending.is_clean:
            link.kill()
            await asyncio.wait([link.ended])
        link.release()

        group, sample = play.id
        for name, text in _streams(ending).items():
            heading = f"== {play.row.where}, group {group}, sample {sample}, {name}"
            self.workers.write_output(f"{heading}\n{text}\n".encode(errors="replace"))
        return ending


def _streams(ending: Ending) -> dict[str, str]:
    """Return what a program has printed, by the name of each stream that it has used."""
    texts = {"standard output": ending.stdout, "standard error": ending.stderr}
    return {name: hide_secrets(text).strip() for name, text in texts.items() if text.strip()}


def _last_words(ending: Ending) -> str:
    return "".join(
        f"\nThe end of its {name}:\n{text[-_SHOWN_CHARS[name] :]}"
        for name, text in _streams(ending).items()
    )


def _most_programs(config: RolloutConfig) -> int:
    """Return `rollout.max_programs`, or else what suits one engine's share of the cores."""
    if config.max_programs:
        return config.max_programs
    engines = max(int(os.environ.get("LOCAL_WORLD_SIZE", "1")) // config.tensor_parallel, 1)
    cores = max(len(os.sched_getaffinity(0)) // engines, 1)
    return min(_PROGRAMS_PER_CORE * cores, _MOST_PROGRAMS_BY_DEFAULT)
