"""Runs many environment instances, or many agents, side by side in one worker process.

Async code shares the process's event loop. Plain code gets a thread for each episode, always the
same one, since objects such as database connections belong to the thread that made them.
"""

import asyncio
import inspect
import pickle
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from megarl.envs import tools
from megarl.envs.replies import Reply, checked_messages
from megarl.renderers.messages import tool_schemas
from megarl.utils.errors import UserError
from megarl.utils.numbers import named_numbers
from megarl.workers.process import failure_text


class _Caller:
    """Calls one episode's code."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1)
        self._latest: Future[Any] | None = None

    async def __call__(self, function: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*arguments, **named)
        if self._latest and not self._latest.done():  # it hangs, and `close` must still run
            self._thread = ThreadPoolExecutor(1)
        self._latest = self._thread.submit(_in_thread, function, *arguments, **named)
        result = await asyncio.wrap_future(self._latest)
        return await result if inspect.isawaitable(result) else result


def _in_thread(function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    try:
        return function(*arguments, **named)
    except StopIteration as error:  # no future can carry it
        raise RuntimeError("it raised StopIteration") from error


def _require(key: str, what: str, function: Any, *arguments: Any) -> None:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError as error:
        raise UserError(f"{key}: {what}: {error}") from None


def _keep_until_done(tasks: set[asyncio.Task[Any]]) -> None:
    task = asyncio.current_task()
    assert task
    tasks.add(task)
    task.add_done_callback(tasks.discard)


class InstanceHost:
    """The instances of an environment class. Each `action` is one of the methods below."""

    def __init__(self, kind: type) -> None:
        key, name = "rollout.environment", kind.__name__
        _require(key, f"{name}() must work without arguments", kind)
        for method, argument in (("reset", "row"), ("step", "message")):
            found = inspect.getattr_static(kind, method, None)
            if inspect.isfunction(found) or found is None:
                _require(key, f"{name} needs a method {method}(self, {argument})", found, 0, 0)
        self._kind: Any = kind
        self.description = {"is_class": True, "has_tools": bool(getattr(kind, "tools", None))}
        self._callers: dict[int, _Caller] = {}
        self._instances: dict[int, Any] = {}
        self._running: set[asyncio.Task[Any]] = set()

    async def __call__(self, action: str, episode: int, **arguments: Any) -> Any:
        _keep_until_done(self._running)
        return await getattr(self, action)(episode, **arguments)

    async def _make(self, episode: int, make: Callable[[], Any]) -> Any:
        caller = self._callers[episode] = _Caller()
        is_async = inspect.iscoroutinefunction(self._kind.step)  # then it may need the loop
        self._instances[episode] = make() if is_async else await caller(make)
        return self._instances[episode]

    async def reset(self, episode: int, row: dict[str, Any], most_chars: int) -> Reply | str:
        instance = await self._make(episode, self._kind)
        result = await self._callers[episode](instance.reset, row)
        own = getattr(instance, "tools", None)
        if isinstance(own, list | tuple):
            own = [tools.schema(tool) if inspect.isroutine(tool) else tool for tool in own]
        # A class may keep something else under that name, such as a dict of its functions.
        schemas = tool_schemas(own) if isinstance(own, list | str) else None
        if result is None:
            return Reply([], tools=schemas)
        try:
            return Reply.of(checked_messages(result), most_chars, tools=schemas)
        except ValueError as error:
            return f"reset returned {result!r:.200}, not None or a list of messages: {error}"

    async def step(self, episode: int, message: dict[str, Any], most_chars: int) -> Reply | str:
        result = await self._callers[episode](self._instances[episode].step, message)
        wrong = f"step returned {result!r:.200}"
        if not isinstance(result, Mapping) or not {"messages", "reward", "done"} & set(result):
            return f"{wrong}, not a dict with messages, reward and done"
        given = {key: value for key, value in result.items() if value is not None}
        if isinstance(numbers := named_numbers({"reward": 0} | given, "reward"), str):
            return f"{wrong}, whose reward is no finite number"
        numbers.pop("done", None)
        scored: Any = {"reward": numbers.pop("reward"), "extras": numbers}
        if given.get("done"):
            return Reply(None, **scored)
        try:
            return Reply.of(checked_messages(given.get("messages", [])), most_chars, **scored)
        except ValueError as error:
            return f"{wrong}: {error}"

    async def save(self, episode: int) -> bytes:
        import cloudpickle

        return bytes(await self._callers[episode](cloudpickle.dumps, self._instances[episode]))

    async def restore(self, episode: int, state: bytes) -> None:
        if type(await self._make(episode, lambda: pickle.loads(state))).__name__ != (
            self._kind.__name__
        ):
            raise TypeError("the saved environment is of another class")

    async def close(self, episode: int) -> None:
        instance, caller = self._instances.pop(episode, None), self._callers.pop(episode, None)
        if caller and hasattr(instance, "close"):
            await caller(instance.close)

    async def shut_down(self, grace_s: float) -> None:
        """The run is over, or the rank has died."""

        async def close(episode: int) -> None:
            try:
                await self.close(episode)
            except Exception:
                print(failure_text(), file=sys.stderr)

        await asyncio.sleep(0)  # calls that have just arrived start first
        if self._running:  # a `reset` may be about to start the sandbox that `close` ends
            await asyncio.wait(self._running, timeout=grace_s / 2)
        await asyncio.gather(*map(close, list(self._instances)))
        if self._running:
            await asyncio.wait(self._running, timeout=grace_s / 4)


class AgentHost:
    def __init__(self, agent: Callable[..., Any]) -> None:
        _require("rollout.agent", "it must be a function agent(row, base_url)", agent, 0, 0)
        self._agent, self._running = agent, set[asyncio.Task[Any]]()
        self._by_name = {"row", "base_url"} <= set(inspect.signature(agent).parameters)

    async def __call__(self, row: dict[str, Any], base_url: str) -> Reply | str:
        _keep_until_done(self._running)
        if self._by_name:
            result = await _Caller()(self._agent, row=row, base_url=base_url)
        else:
            result = await _Caller()(self._agent, row, base_url)
        if isinstance(numbers := named_numbers(result), str):
            return numbers
        return Reply(None, reward=numbers.pop("score"), extras=numbers)

    async def shut_down(self, grace_s: float) -> None:
        """Cancelling runs the async agents' `finally` blocks."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
