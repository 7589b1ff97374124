"""A judge's process in which a script stands in for vLLM. It answers with the last message.

As a module, it takes the place of `megarl.judge.server`. Like vLLM's, its engine is a child process
that ends on SIGTERM.
"""

import asyncio
import json
import multiprocessing
import os
import signal
import time
from unittest import mock

from megarl.judge import server


def instead_of_vllm():
    return mock.patch("megarl.judge.process._SERVER", "tests.support.scripted_judge")


def _engine_process(is_ready):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    is_ready.set()
    time.sleep(600)


class Engine:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        is_ready = context.Event()
        self.process = context.Process(target=_engine_process, args=(is_ready,))
        self.process.start()
        is_ready.wait()
        self.is_asleep = False

    @property
    def errored(self):
        return not self.process.is_alive()

    async def sleep(self, level):
        print("asleep")
        self.is_asleep = True

    async def wake_up(self):
        print("awake")
        self.is_asleep = False

    async def application(self, scope, receive, send):
        request = json.loads((await receive())["body"])
        await asyncio.sleep(request.get("seconds", 0))
        content = request["messages"][-1]["content"]
        reply = {"choices": [{"message": {"content": content}}], "environment": dict(os.environ)}
        is_served = scope["path"] == "/v1/chat/completions" and not self.is_asleep
        headers = [(b"content-type", b"application/json")]
        status = 200 if is_served else 503
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": json.dumps(reply).encode()})


async def start(architecture, arguments):
    if arguments.get("fails"):
        raise MemoryError("no room for the weights")
    engine = Engine()
    return engine, engine.application


if __name__ == "__main__":
    server.main(start)
