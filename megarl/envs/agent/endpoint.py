"""Serves the HTTP endpoint through which users' agents call the policy, in any of three APIs.

It listens on loopback, and each episode's URL holds a secret that dies with the episode.
"""

import logging
import re
import secrets
import sys
from collections import deque
from concurrent.futures import Future

from aiohttp import web

from megarl.envs.agent.delivery import Delivery
from megarl.envs.agent.protocols import anthropic, chat, responses
from megarl.envs.agent.protocols.base import ApiError, Exchange
from megarl.envs.agent.session import Agent, Session
from megarl.envs.replies import Reply
from megarl.utils.errors import printable
from megarl.workers import background

MOST_BODY_BYTES = 16 * 2**20
HEARTBEAT_S = 4.0  # under httpx's default time-out for a read
_MOST_NOTED_FIELDS = 256
# Writing a stream takes the GIL from the step loop, so with many streams each write holds more.
_MOST_WRITES_PER_S = 200
_POSTED = (
    "chat/completions",
    "responses",
    "responses/input_tokens",
    "messages",
    "messages/count_tokens",
)
_SERVED = f"Only GET /v1/models and POST /v1/{', /v1/'.join(_POSTED)} are served."
# Anthropic's client adds a /v1 of its own to the base URL, and others expect it to be there.
_PATH = re.compile(r"/*([^/]*)(?:/+v1)*/*(.*?)/*", re.DOTALL)


class Endpoint:
    """An endpoint is the HTTP server for one task's agents on one replica. It starts lazily.

    Args:
        model_name: the name under which it lists the policy.
        speaks: it may print a note on fields that it ignores.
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
        self._streams = 0  # that are open now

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
        path = _PATH.fullmatch(request.path)
        assert path
        secret, route = path.groups()
        is_anthropics = route.startswith("messages") or "anthropic-version" in request.headers
        try:
            session = self._session(secret)
            if (request.method, route) == ("GET", "models"):
                protocol = anthropic if is_anthropics else chat
                return web.json_response(protocol.model_list(self._model_name))
            if request.method != "POST" or route not in _POSTED:
                raise ApiError(404, _SERVED, "unknown_url")
            body = await _read_body(request)
            # The episode may have ended while the body was arriving.
            return await self._post(request, self._session(secret), route, body)
        except ApiError as error:
            if secret in self._sessions:
                session.counts["agent/refused_calls"] += 1
            kind = anthropic.AnthropicExchange if is_anthropics else chat.ChatExchange
            return web.json_response(kind.error_body(error), status=error.status)

    def _session(self, secret: str) -> Session:
        if secret not in self._sessions:
            self._late_events.append(("agent/late_calls", None))
            raise ApiError(404, "This episode has ended, or the URL is wrong.", "episode_ended")
        return self._sessions[secret]

    async def _post(
        self, request: web.BaseRequest, session: Session, route: str, body: bytes
    ) -> web.StreamResponse:
        exchange = self._exchange(session, route, body)
        if route == "messages/count_tokens":
            return web.json_response(anthropic.token_count(session.count_tokens(exchange.request)))
        if route == "responses/input_tokens":
            return web.json_response(responses.token_count(session.count_tokens(exchange.request)))
        call = session.admit(exchange.request)
        self.calls += 1
        self._note_ignored(call.request.ignored | session.unshown_fields(call.request))
        delivery = Delivery(request, exchange, session, call, HEARTBEAT_S, self._pause_s)
        self._streams += call.request.streams
        try:
            return await delivery.run()
        finally:
            self._streams -= call.request.streams

    def _exchange(self, session: Session, route: str, body: bytes) -> Exchange:
        if route.startswith("messages"):
            return anthropic.AnthropicExchange(body, self._model_name)
        if route.startswith("responses"):
            return responses.ResponsesExchange(body, self._model_name, session.responses)
        return chat.ChatExchange(body, self._model_name)

    def _pause_s(self) -> float:
        return self._streams / _MOST_WRITES_PER_S

    def _note_ignored(self, names: set[str]) -> None:
        new = sorted(names - self._noted)[: _MOST_NOTED_FIELDS - len(self._noted)]
        if self._speaks and new:
            self._noted.update(new)
            listed = printable(", ".join(f"{name:.80}" for name in new))
            text = f"note: these fields of the agent's requests are ignored: {listed}"
            print(text, file=sys.stderr)


async def _read_body(request: web.BaseRequest) -> bytes:
    try:
        return await request.clone(client_max_size=MOST_BODY_BYTES).read()
    except web.HTTPRequestEntityTooLarge:
        text = f"A request may have at most {MOST_BODY_BYTES:,} bytes."
        raise ApiError(413, text, "request_too_large") from None
