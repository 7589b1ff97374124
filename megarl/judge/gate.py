"""Stands before vLLM's HTTP application: it asks for the secret, and keeps messages text."""

import contextlib
import json
import re
import secrets
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from typing import Any

# The types of ASGI, the interface between an HTTP server and its application.
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Application = Callable[[Message, Receive, Send], Awaitable[None]]

# A request's fields that go through the chat template, in OpenAI's protocols and in Anthropic's.
_CHAT_FIELDS = ("messages", "input", "instructions", "system")
_ZERO_WIDTH_SPACE = "\u200b"


class Gate:
    """This ASGI application passes on only the requests whose path begins with a secret.

    vLLM tokenizes a chat after it has rendered it. An answer that spells out `<|im_end|>` could so
    end the user's turn, and write the judge's verdict itself. The gate therefore puts a zero-width
    space into each control token that stands in a message.

    Args:
        before_sending: is called before each part of a reply goes out.
    """

    def __init__(
        self,
        application: Application,
        secret: str,
        control_tokens: Sequence[str],
        before_sending: Callable[[], None],
    ) -> None:
        self._application = application
        self._secret = secret.encode()
        self._control_token = re.compile("|".join(map(re.escape, control_tokens)) or "(?!)")
        self._before_sending = before_sending

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        secret, _, route = scope["path"].lstrip("/").partition("/")
        if not secrets.compare_digest(secret.encode(errors="replace"), self._secret):
            await send({"type": "http.response.start", "status": 404, "headers": []})
            await send({"type": "http.response.body"})
            return
        body = self._as_text(await _read_body(receive))
        unread = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()  # then only a disconnect can come

        async def send_checked(message: Message) -> None:
            self._before_sending()
            await send(message)

        headers = [header for header in scope["headers"] if header[0] != b"content-length"]
        path = f"/{route}"
        inner = {**scope, "path": path, "raw_path": path.encode(), "headers": headers}
        await self._application(inner, receive_again, send_checked)

    def _as_text(self, body: bytes) -> bytes:
        with contextlib.suppress(ValueError, TypeError):  # vLLM says what is wrong with such a body
            request = json.loads(body)
            chat = {name: self._defused(request[name]) for name in _CHAT_FIELDS if name in request}
            return json.dumps(request | chat).encode()
        return body

    def _defused(self, value: Any) -> Any:
        """Return a JSON value with no control token in any of its texts."""
        if isinstance(value, list):
            return [self._defused(each) for each in value]
        if isinstance(value, dict):
            return {name: self._defused(each) for name, each in value.items()}
        while isinstance(value, str) and self._control_token.search(value):  # tokens may overlap
            value = self._control_token.sub(_broken, value)
        return value


def _broken(token: re.Match[str]) -> str:
    return token[0][0] + _ZERO_WIDTH_SPACE + token[0][1:]


async def _read_body(receive: Receive) -> bytes:
    parts = []
    while True:
        message = await receive()
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)
