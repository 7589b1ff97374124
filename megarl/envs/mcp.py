"""Tools can come from MCP servers over stdio. Each worker process starts its own copy of each."""

import asyncio
import functools
import json
import os
import shlex
from typing import Any

from mcp import Client, StdioServerParameters
from mcp.shared.exceptions import ConnectionClosedError

from megarl.envs.tools import BadCall, Tools
from megarl.utils.errors import UserError

_START_TIMEOUT_S = 120


async def connect(
    key: str, commands: list[str], tools: Tools
) -> tuple[list[Any], list[dict[str, Any]]]:
    """Start MCP servers, and add their tools to a dict of tools by name.

    Returns:
        The tasks that hold the connections, which the caller must keep, and the tools' schemas.
    """
    tasks = []
    schemas = []
    for command in commands:
        ready: asyncio.Future[tuple[Any, list[Any]]] = asyncio.Future()
        task = asyncio.create_task(_hold(command, ready))
        tasks.append(task)
        either: list[asyncio.Future[Any]] = [task, ready]
        await asyncio.wait(either, timeout=_START_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            cause = _innermost(task.exception()) if task.done() else "it does not answer"
            raise UserError(f"{key}: cannot start {command!r}: {cause}")
        client, listed = ready.result()
        for tool in listed:
            if tool.name in tools:
                raise UserError(f"{key}: two tools are named {tool.name}")
            tools[tool.name] = functools.partial(_call, client, task, tool.name)
            described = {"description": tool.description or "", "parameters": tool.input_schema}
            schemas.append({"type": "function", "function": {"name": tool.name} | described})
    return tasks, schemas


async def _hold(command: str, ready: asyncio.Future[tuple[Any, list[Any]]]) -> None:
    """Hold an MCP connection open for ever, since one asyncio task must both open and close it."""
    program, *arguments = shlex.split(command)
    server = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
    async with Client(server) as client:
        pages = [await client.list_tools()]
        while cursor := pages[-1].next_cursor:
            pages.append(await client.list_tools(cursor=cursor))
        ready.set_result((client, [tool for page in pages for tool in page.tools]))
        await asyncio.Event().wait()


async def _call(client: Any, task: asyncio.Task[None], name: str, /, **arguments: Any) -> Any:
    try:
        result = await client.call_tool(name, arguments)
    except Exception as error:
        if task.done() or isinstance(error, ConnectionClosedError):
            os._exit(1)  # the server has died, and the next worker process starts a new one
        raise
    parts = [_shown(part) for part in result.content]
    has_text = any(part.type == "text" and part.text for part in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    texts = [part for part in parts if isinstance(part, str)]
    if result.is_error:
        raise BadCall("\n".join(texts))
    if len(texts) == len(parts):
        return "\n".join(texts)
    return [piece for part in parts for piece in ("\n", part)][1:]


def _shown(part: Any) -> str | dict[str, str]:
    """Turn one part of an MCP result into text, or into an image, for the model."""
    if part.type == "text":
        return str(part.text)
    if part.type == "image":
        return _image(part.mime_type, part.data)
    if part.type == "resource_link":
        link = f"{part.name}: {part.uri}"
        return f"{link} ({part.description})" if part.description else link
    if part.type != "resource":
        return f"[{part.type}]"
    resource = part.resource
    if hasattr(resource, "text"):
        return str(resource.text)
    if (resource.mime_type or "").startswith("image/"):
        return _image(resource.mime_type, resource.blob)
    return f"[binary resource: {resource.uri}]"


def _image(mime_type: str, base64: str) -> dict[str, str]:
    return {"type": "image", "url": f"data:{mime_type};base64,{base64}"}


def _innermost(error: BaseException | None) -> BaseException | None:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
