"""Serves the OpenAI-compatible HTTP endpoint through which users' agents call the policy.

It listens on loopback, and each episode's URL holds a secret that dies with the episode.
"""

import asyncio
import json
import logging
import secrets
import sys
from collections import deque
from concurrent.futures import Future

from aiohttp import web

from megarl.envs.agent.protocol import Answer, ApiError, ChatRequest, model_list
from megarl.envs.agent.session import Agent, Call, Session
from megarl.envs.replies import Reply
from megarl.utils.errors import printable
from megarl.workers import background

MOST_BODY_BYTES = 16 * 2**20
HEARTBEAT_S = 4.0  # under httpx's default time-out for a read
_MOST_NOTED_SETTINGS = 64


class Endpoint:
    """An endpoint is the HTTP server for one task's agents on one replica. It starts lazily.

    Args:
        model_name: the name under which it lists the policy.
        speaks: it may print a note on settings that it ignores.
        late_events: gets an entry for each call that comes after its episode's end.

    Attributes:
        calls: the number of calls admitted so far, over all episodes.
    """

    def __init__(
        self, model_name: str, speaks: bool, late_events: deque[tuple[str, str | None]]
    ) -> None:
        self.calls = 0
        self._model_name = model_name
        self._speaks = speaks
        self._late_events = late_events
        self._sessions: dict[str, Session] = {}  # by secret
        self._server: web.ServerRunner | None = None
        self._port = 0
        self._noted: set[str] = set()

    def run(self, session: Session, agent: Agent) -> Future[Reply]:
        """Start one episode's agent, and serve its chat requests."""
        if self._server is None:
            background.submit(self._start()).result()
        return background.submit(self._run(session, agent))

    def close(self) -> None:
        if self._server:
            background.submit(self._server.cleanup()).result()
            self._server = None

    async def _start(self) -> None:
        quiet = logging.Logger("megarl.endpoint", logging.CRITICAL)  # of clients' broken requests
        # Cancelling a handler whose client has gone is how a lost reply is noticed.
        server = web.Server(self._handle, handler_cancellation=True, access_log=None, logger=quiet)
        self._server = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._server.setup()
        await web.TCPSite(self._server, "127.0.0.1", 0, backlog=4096).start()
        self._port = self._server.addresses[0][1]

    async def _run(self, session: Session, agent: Agent) -> Reply:
        secret = secrets.token_urlsafe(24)
        self._sessions[secret] = session
        try:
            return await session.run_agent(agent, f"http://127.0.0.1:{self._port}/{secret}/v1")
        finally:
            del self._sessions[secret]

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        secret, _, route = request.path.lstrip("/").partition("/")
        try:
            session = self._session(secret)
            match request.method, route.replace("//", "/").rstrip("/"):
                case "POST", "v1/chat/completions":
                    body = await _read_body(request)
                    # The episode may have ended while the body was arriving.
                    return await self._complete(request, self._session(secret), body)
                case "GET", "v1/models":
                    return web.json_response(model_list(self._model_name))
            text = "Only POST /v1/chat/completions and GET /v1/models are served."
            raise ApiError(404, text, "unknown_url")
        except ApiError as error:
            if secret in self._sessions:
                session.counts["agent/refused_calls"] += 1
            return web.json_response(error.body, status=error.status)

    def _session(self, secret: str) -> Session:
        if secret not in self._sessions:
            self._late_events.append(("agent/late_calls", None))
            raise ApiError(404, "This episode has ended, or the URL is wrong.", "episode_ended")
        return self._sessions[secret]

    async def _complete(
        self, request: web.BaseRequest, session: Session, body: bytes
    ) -> web.StreamResponse:
        chat = ChatRequest.read(body)
        self._note_overruled(chat.overruled)
        call = session.admit(chat)
        self.calls += 1
        content_type = "text/event-stream" if chat.streams else "application/json"
        response = web.StreamResponse(headers={"Content-Type": content_type})
        try:
            await _wait_for_turn(call, request, response)
            try:
                answer = _answer(session, call)
            except ApiError as error:
                if not response.prepared:
                    raise
                # A heartbeat has sent the status already, so only the body can tell.
                await response.write_eof(_framed(chat, [json.dumps(error.body)]))
                return response

            rest = self._written(chat, answer)
            if not response.prepared:  # one write, since each hands the GIL to the step loop
                response = web.Response(body=rest, content_type=content_type)
                rest = b""
            await response.prepare(request)
            is_connected = request.transport and not request.transport.is_closing()
            if is_connected and session.is_open(call):
                session.deliver(call, answer)  # first, since the client's next call extends it
            await response.write_eof(rest)
        except ConnectionError:
            pass
        finally:
            session.abandon(call)
        return response

    def _written(self, chat: ChatRequest, answer: Answer) -> bytes:
        model = chat.model if isinstance(chat.model, str) else self._model_name
        if chat.streams:
            return _framed(chat, [*answer.chunks(model, chat.wants_usage), "[DONE]"])
        return _framed(chat, [answer.completion(model)])

    def _note_overruled(self, names: list[str]) -> None:
        new = set(names) - self._noted
        if self._speaks and new and len(self._noted) < _MOST_NOTED_SETTINGS:
            self._noted |= new
            listed = printable(f"{', '.join(sorted(new)):.300}")
            text = f"note: the agent's {listed} is ignored: the run's sampling settings win"
            print(text, file=sys.stderr)


async def _wait_for_turn(
    call: Call, request: web.BaseRequest, response: web.StreamResponse
) -> None:
    """Wait for the model's reply, sending keep-alive bytes so that the agent does not time out."""
    done = asyncio.wrap_future(call.turn.done)
    while True:
        await asyncio.wait([done], timeout=HEARTBEAT_S)
        if done.done():
            return
        await response.prepare(request)
        await response.write(b": waiting\n\n" if call.request.streams else b" ")


def _answer(session: Session, call: Call) -> Answer:
    if not session.is_open(call):
        raise ApiError(404, "This episode has ended.", "episode_ended")
    return session.answer(call)


def _framed(chat: ChatRequest, texts: list[str]) -> bytes:
    """Join pieces of JSON into a body: as server-sent events for a stream, or else as they are."""
    if chat.streams:
        texts = [f"data: {text}\n\n" for text in texts]
    return "".join(texts).encode()


async def _read_body(request: web.BaseRequest) -> bytes:
    try:
        return await request.clone(client_max_size=MOST_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        text = f"A request may have at most {MOST_BODY_BYTES:,} bytes."
        raise ApiError(413, text, "request_too_large") from None
