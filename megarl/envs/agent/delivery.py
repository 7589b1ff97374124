"""Sends an agent the reply to a call over HTTP: whole, or as a stream while it is being sampled."""

import asyncio
import contextlib
import json
import time
from collections.abc import Callable

from aiohttp import web

from megarl.envs.agent.call import Call, Deltas
from megarl.envs.agent.protocols.base import ApiError, Exchange
from megarl.envs.agent.session import Session


class Delivery:
    """A delivery writes one reply, and tells the session how much of it the agent has been sent.

    Args:
        heartbeat_s: the longest silence, so that the agent's client does not time out.
        pause_s: gives the shortest time between two writes of a stream.
    """

    def __init__(
        self,
        request: web.BaseRequest,
        exchange: Exchange,
        session: Session,
        call: Call,
        heartbeat_s: float,
        pause_s: Callable[[], float],
    ) -> None:
        self._request = request
        self._exchange = exchange
        self._session = session
        self._call = call
        call.is_connected = lambda: bool(request.transport and not request.transport.is_closing())
        self._heartbeat_s = heartbeat_s
        self._pause_s = pause_s
        self._streams = exchange.request.streams
        self._content_type = "text/event-stream" if self._streams else "application/json"
        self._response = web.StreamResponse(headers={"Content-Type": self._content_type})

    async def run(self) -> web.StreamResponse:
        """Wait for the model's turn, and send it.

        Raises:
            ApiError: the call has failed before anything was written.
        """
        try:
            done = asyncio.wrap_future(self._call.turn.done)
            if self._call.turn.on_tokens:
                await self._stream_until(done)
            else:
                await self._wait_for(done)
            await self._finish()
        except ConnectionError:
            pass
        finally:
            self._session.abandon(self._call)
        return self._response

    async def _wait_for(self, done: asyncio.Future[str]) -> None:
        while True:
            await asyncio.wait([done], timeout=self._heartbeat_s)
            if done.done():
                return
            await self._write([])

    async def _stream_until(self, done: asyncio.Future[str]) -> None:
        call = self._call
        done.add_done_callback(lambda _: call.has_tokens.set())
        heartbeat_at = time.monotonic() + self._heartbeat_s
        while not done.done():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(heartbeat_at - time.monotonic()):
                    await call.has_tokens.wait()
            if done.done() or not self._session.is_open(call):
                return
            self._check_connected()
            deltas = call.take_deltas()
            if deltas or time.monotonic() >= heartbeat_at:
                await self._write(deltas)
                heartbeat_at = time.monotonic() + self._heartbeat_s
            await asyncio.wait([done], timeout=min(self._pause_s(), self._heartbeat_s))

    async def _finish(self) -> None:
        exchange = self._exchange
        self._check_connected()
        try:
            answer = self._session.answer(self._call)
        except ApiError as error:
            if not self._response.prepared:
                raise
            # The status has been sent already, so only the body can tell.
            text = json.dumps(exchange.error_body(error))
            if self._streams:
                text = exchange.error_event(error)
            await self._response.write_eof(text.encode())
            return

        if self._streams:
            text = self._events(self._call.deltas_up_to(answer.message)) + exchange.closing(answer)
        else:
            text = json.dumps(exchange.whole(answer))
        self._session.deliver(self._call, answer)  # first, since the client's next call extends it
        if self._response.prepared:
            await self._response.write_eof(text.encode())
        else:  # one write, since each hands the GIL to the step loop
            self._response = web.Response(body=text.encode(), content_type=self._content_type)

    def _events(self, deltas: Deltas) -> str:
        """Return deltas as a stream's events. It opens late, so that an error keeps its status."""
        events = "" if self._response.prepared else self._exchange.opening(self._call.prompt_tokens)
        return events + "".join(self._exchange.delta(kind, text) for kind, text in deltas)

    async def _write(self, deltas: Deltas) -> None:
        """Send deltas, or without any a heartbeat."""
        text = " "  # which JSON allows before a value
        if self._streams:
            text = self._events(deltas) + ("" if deltas else self._exchange.heartbeat)
        await self._response.prepare(self._request)
        await self._response.write(text.encode())

    def _check_connected(self) -> None:
        if not self._call.is_connected():
            raise ConnectionResetError
