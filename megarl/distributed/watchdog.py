"""Ends the whole job, with the real cause, when a rank fails, dies or stalls.

Two threads on each rank do the watching, since the main one may be stuck in a collective.
"""

import contextlib
import json
import os
import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import NoReturn

import psutil
import torch
import torch.distributed as dist

from megarl.distributed.world import World
from megarl.utils.errors import describe, exit_now

_POLL_S = 0.5
_GRACE_S = 2.0  # for other ranks to learn of a failure before the launcher takes the store away
# What a collective raises when another rank has gone. That rank is the cause, not this one.
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|ncclRemoteError")


class Watchdog:
    """A watchdog ends this process when it stalls, or when another rank fails or dies.

    One thread polls the store for another rank's failure, and checks this rank's heartbeat. The
    other waits on a receive from the next rank, which fails as soon as that process dies.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self._launcher_pid = os.getppid()
        self._store = world.connect_to_store()
        self._node = os.environ.get("GROUP_RANK", "0")
        self._ending = threading.Lock()
        self._finished = False
        self._threads = [self._start(self._poll)]

    def watch_neighbour(self) -> None:
        """Start a thread that notices if the next rank's process dies. All ranks call together."""
        if self.world.size > 1:
            self._ring = dist.new_group(timeout=timedelta(days=365), backend="gloo")
            self._processes = self.world.all_gather(f"pid {os.getpid()} on {socket.gethostname()}")
            self._threads.append(self._start(self._wait_for_neighbour))

    def finish(self) -> None:
        """Stop the watchdog's threads after a clean run. All ranks call this together."""
        self.world.barrier()
        self._finished = True
        if self.world.size > 1:
            dist.send(torch.zeros(1), (self.world.rank - 1) % self.world.size, self._ring)
        for thread in self._threads:
            thread.join()

    def fail(self, message: str, is_stall: bool = False) -> NoReturn:
        """Exit this process after a failure. Each node prints only the job's first failure."""
        self._ending.acquire()  # a second thread that gets here waits for the exit
        own = {"message": message, "rank": self.world.rank, "node": self._node, "stall": is_stall}
        first = own
        with contextlib.suppress(dist.DistError):
            first = json.loads(self._store.compare_set("failure", "", json.dumps(own)))
        prints_for_node = first["node"] != self._node and os.environ["LOCAL_RANK"] == "0"
        if first["rank"] == self.world.rank or prints_for_node:
            print(first["message"], file=sys.stderr, flush=True)
        if first["stall"]:
            time.sleep(_POLL_S * 2)  # so that the cause stays on top
            print(self._main_thread_stack(), file=sys.stderr, flush=True)
        if self.world.size > 1:
            time.sleep(_GRACE_S)
        exit_now(1)

    def _main_thread_stack(self) -> str:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        stack = "".join(traceback.format_stack(frame)).rstrip()
        return f"rank {self.world.rank} is in phase {self.world.phase}:\n{stack}"

    def _start(self, target: Callable[[], None]) -> threading.Thread:
        thread = threading.Thread(target=target, daemon=True)
        thread.start()
        return thread

    def _wait_for_neighbour(self) -> None:
        neighbour = (self.world.rank + 1) % self.world.size
        try:
            dist.recv(torch.zeros(1), neighbour, self._ring)
        except RuntimeError:
            self.fail(
                f"megarl: rank {neighbour} ({self._processes[neighbour]}) died without a message. "
                "It was killed, ran out of memory or crashed, or its node is gone."
            )

    def _poll(self) -> None:
        world = self.world
        limit = self.world.timeout.total_seconds()
        while not self._finished:
            if world.has_launcher and os.getppid() != self._launcher_pid:
                self.fail(f"megarl: the launcher of rank {world.rank} has died")
            if world.last_progress and time.monotonic() - world.last_progress > limit:
                self.fail(self._stall_message(), is_stall=True)
            try:
                if self._store.check(["failure"]):
                    self.fail("")
            except dist.DistError:
                if not self._finished:
                    self.fail("megarl: the job's first node, which holds its store, is gone")
            time.sleep(_POLL_S)

    def _stall_message(self) -> str:
        return (
            f"megarl: rank {self.world.rank} has made no progress in phase {self.world.phase} for "
            f"{self.world.timeout.total_seconds():g} s (trainer.timeout_s). Each rank's stack "
            "follows; the stalled rank's differs from the others', or is missing."
        )

    def report(self, error: BaseException) -> NoReturn:
        """End the job because the main thread has raised `error`."""
        if isinstance(error, RuntimeError) and "Timed out waiting" in str(error):
            self.fail(self._stall_message(), is_stall=True)
        if _LOST_PEER.search(str(error)):
            time.sleep(2 * _GRACE_S)  # the thread that watches that rank can name it
        self.fail(describe(error))


@contextlib.contextmanager
def joined(timeout_s: float, computes: bool = True, generates: bool = True) -> Iterator[World]:
    """This context manager joins the job under a watchdog. Any error inside ends the process.

    `computes` and `generates` go to `World.connect`.
    """
    world = World(timeout_s)
    world.launched_at = psutil.Process().create_time()
    watch = Watchdog(world)
    try:
        world.connect(computes, generates)
        watch.watch_neighbour()
        yield world
        watch.finish()
    except KeyboardInterrupt:
        watch.fail("megarl: interrupted. To save first, send SIGTERM instead.")
    except BaseException as error:  # torch's checkpoint errors are no Exceptions
        watch.report(error)
