"""The HTTP server. It listens on loopback, and each episode's URL is a secret that dies with it."""

import asyncio
import json
import logging
import secrets
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from aiohttp import web

from megarl.envs.agent.protocol import Answer, ApiError, ChatRequest
from megarl.envs.agent.session import Call, Limits, Outcome, Session
from megarl.envs.environment import Environment
from megarl.renderers.messages import with_system_prompt
from megarl.renderers.observations import ObservationEncoder
from megarl.renderers.turns import TurnParser
from megarl.utils.errors import printable
from megarl.workers import background

MOST_BODY_BYTES = 16 * 2**20
HEARTBEAT_S = 4.0  # under httpx's default time-out for a read


class Endpoint:
    """One replica's. It starts with the first episode. `speaks` lets it print a note."""

    def __init__(
        self,
        environment: Environment,
        parser: TurnParser,
        encoder: ObservationEncoder,
        model: str,
        system_prompt: str | None,
        speaks: bool,
    ) -> None:
        self.environment, self._parser, self._encoder = environment, parser, encoder
        self._model, self._system_prompt, self._speaks = model, system_prompt, speaks
        self.late_calls: deque[int] = deque()  # a 1 for each, until the step loop takes it
        self._sessions: dict[str, Session] = {}
        self._server: web.ServerRunner | None = None
        self._port, self._noted = 0, set[str]()

    def open(self, row: dict[str, Any], limits: Limits, wake: Callable[[], None]) -> Session:
        """Start an agent on this row."""
        if self._server is None:
            background.submit(self._start()).result()
        session = Session(self._parser, self._encoder, limits, wake)
        session.outcome = background.submit(self._run(session, row))
        session.outcome.add_done_callback(lambda _: wake())
        return session

    def close(self) -> None:
        if self._server:
            background.submit(self._server.cleanup()).result()
            self._server = None

    async def _start(self) -> None:
        # Cancelling a handler whose client has gone is how a lost reply is noticed.
        quiet = logging.Logger("megarl.endpoint", logging.CRITICAL)  # of clients' broken requests
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, logger=quiet)
        self._server = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._server.setup()
        await web.TCPSite(self._server, "127.0.0.1", 0, backlog=4096).start()
        self._port = self._server.addresses[0][1]

    async def _run(self, session: Session, row: dict[str, Any]) -> Outcome:
        self._sessions[secret := secrets.token_urlsafe(24)] = session
        try:
            url = f"http://127.0.0.1:{self._port}/{secret}/v1"
            return await session.run(self.environment, row, url)
        finally:
            del self._sessions[secret]

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        secret, _, route = request.path.lstrip("/").partition("/")
        try:
            session = self._session(secret)
            match request.method, route.replace("//", "/").rstrip("/"):
                case "POST", "v1/chat/completions":
                    body = await _body(request)
                    return await self._complete(request, self._session(secret), body)
                case "GET", "v1/models":
                    model = {
                        "id": self._model,
                        "object": "model",
                        "created": 0,
                        "owned_by": "megarl",
                    }
                    return web.json_response({"object": "list", "data": [model]})
            text = "Only POST /v1/chat/completions and GET /v1/models are served."
            raise ApiError(404, text, "unknown_url")
        except ApiError as error:
            if secret in self._sessions:
                session.counts["agent/refused_calls"] += 1
            return web.json_response(error.body, status=error.status)

    def _session(self, secret: str) -> Session:
        if secret not in self._sessions:
            self.late_calls.append(1)
            raise ApiError(404, "This episode has ended, or the URL is wrong.", "episode_ended")
        return self._sessions[secret]

    async def _complete(
        self, request: web.BaseRequest, session: Session, body: bytes
    ) -> web.StreamResponse:
        chat = ChatRequest.read(body)
        chat = replace(chat, messages=with_system_prompt(chat.messages, self._system_prompt))
        self._note_overruled(chat.overruled)
        call = session.admit(chat)
        kind = "text/event-stream" if chat.streams else "application/json"
        response = web.StreamResponse(headers={"Content-Type": kind})
        try:
            await self._wait_for(call, request, response)
            if session.is_open(call):
                data = self._written(chat, answer := session.answer(call))
            elif response.prepared:
                data = b""
            else:
                raise ApiError(404, "This episode has ended.", "episode_ended")
            rest = data
            if not response.prepared:  # one write, since each hands the GIL to the step loop
                response, rest = web.Response(body=data, content_type=kind), b""
            await response.prepare(request)
            if data and request.transport and not request.transport.is_closing():
                session.deliver(call, answer)  # first, since the client's next call extends it
            await response.write_eof(rest)
        except ConnectionError:
            pass
        finally:
            session.abandon(call)
        return response

    @staticmethod
    async def _wait_for(call: Call, request: web.BaseRequest, response: web.StreamResponse) -> None:
        """An update may come in mid-call. Padding meanwhile keeps a client from timing out."""
        done = asyncio.wrap_future(call.done)
        while not (await asyncio.wait([done], timeout=HEARTBEAT_S))[0]:
            await response.prepare(request)
            await response.write(b": waiting\n\n" if call.request.streams else b" ")

    def _written(self, chat: ChatRequest, answer: Answer) -> bytes:
        model = chat.model if isinstance(chat.model, str) else self._model
        if not chat.streams:
            return json.dumps(answer.completion(model)).encode()
        events = [*map(json.dumps, answer.chunks(model, chat.wants_usage)), "[DONE]"]
        return "".join(f"data: {event}\n\n" for event in events).encode()

    def _note_overruled(self, names: list[str]) -> None:
        if self._speaks and len(self._noted) < 64 and (new := set(names) - self._noted):
            self._noted |= new
            listed = printable(f"{', '.join(sorted(new)):.300}")
            text = f"note: the agent's {listed} is ignored: the run's sampling settings win"
            print(text, file=sys.stderr)


async def _body(request: web.BaseRequest) -> bytes:
    try:
        return await request.clone(client_max_size=MOST_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        text = f"A request may have at most {MOST_BODY_BYTES:,} bytes."
        raise ApiError(413, text, "request_too_large") from None
