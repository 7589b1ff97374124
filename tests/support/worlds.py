"""A set of rank processes that stays up and runs one function after another on every rank."""

import gc
import importlib
import multiprocessing
import os
import pickle
import socket
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _send(connection, value):
    connection.send_bytes(pickle.dumps(value))  # `send` would pass tensors by shared memory


class Ranks:
    def __init__(self, size, pretend_cuda=False, pretend_h100=False):
        self.pretend_cuda = pretend_cuda
        self.pretend_h100 = pretend_h100
        self.size, self.processes, self.connections = size, [], []

    def _start(self):
        port = free_port()
        # A GPU, real or pretend, must be set up before the libraries are imported.
        pretends = self.pretend_cuda, self.pretend_h100
        forks = os.environ.get("CUDA_VISIBLE_DEVICES") == "" and not any(pretends)
        context = multiprocessing.get_context("forkserver" if forks else "spawn")
        multiprocessing.set_forkserver_preload(["tests.support.preloaded"])
        for rank in range(self.size):
            ours, theirs = multiprocessing.Pipe()
            env = os.environ | {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "WORLD_SIZE": str(self.size),
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "OMP_NUM_THREADS": "1",
            }
            process = context.Process(target=_serve, args=(theirs, env, *pretends))
            process.start()
            theirs.close()
            self.processes.append(process)
            self.connections.append(ours)

    def run(self, function, *args, timeout=240, **kwargs):
        """The result of `function(world, *args, **kwargs)` on each rank."""
        if not self.processes:
            self._start()
        for connection in self.connections:
            _send(connection, (function.__module__, function.__name__, args, kwargs))
        results, deadline = {}, time.monotonic() + timeout
        try:
            while waiting := [c for c in self.connections if c not in results]:
                ready = wait(waiting, deadline - time.monotonic())
                assert ready, f"{function.__name__} hangs"
                for connection in ready:
                    failure, results[connection] = connection.recv()
                    assert not failure, f"rank {self.connections.index(connection)}:\n{failure}"
        except BaseException:
            self.close()  # the others may be stuck; the next test starts new ones
            raise
        return [results[connection] for connection in self.connections]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes, self.connections = [], []


def _serve(connection, env, pretend_cuda, pretend_h100):
    os.environ.update(env)
    os.chdir(ROOT)
    multiprocessing.set_start_method(None, force=True)  # as in a process that a user starts
    from megarl.compat import libraries, noise

    libraries.configure_libraries()
    if pretend_cuda:
        os.environ["TORCHDYNAMO_DISABLE"] = "1"  # there is nothing to compile for
        with noise.quiet():
            importlib.import_module("tests.support.triton_interpreter")
            importlib.import_module("tests.support.pretend_cuda").install()
    if pretend_h100:
        with noise.quiet():
            importlib.import_module("tests.support.pretend_h100").install()
    from megarl.distributed.world import World

    world = World(timeout_s=240)
    world.connect(generates=False)
    # vLLM would thaw the libraries' millions of objects, and each collection would take a second.
    freeze, gc.freeze, gc.unfreeze = gc.freeze, lambda: None, lambda: None
    imported = 0
    while True:
        module, name, args, kwargs = connection.recv()
        try:
            with noise.quiet():
                function = getattr(importlib.import_module(module), name)
                reply = None, function(world, *args, **kwargs)
        except Exception:
            reply = traceback.format_exc(), None
        _send(connection, reply)
        if len(sys.modules) > imported + 100:
            imported = len(sys.modules)
            gc.collect()
            freeze()
