"""One worker process runs many environment instances, or many agents, side by side.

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
from megarl.envs.replies import Reply, checked_messages, final_reply, sendable
from megarl.renderers.messages import tool_schemas
from megarl.utils.errors import UserError
from megarl.utils.numbers import named_numbers
from megarl.workers.process import failure_text

_STEP_KEYS = ("messages", "reward", "done")
# Other libraries' names for two of those keys, such as Gym's.
_OTHER_NAMES = {
    "messages": ("observation", "observations", "obs", "next_observation", "message"),
    "done": ("terminated", "truncated", "terminal", "is_done", "episode_done"),
    "reward": ("rewards",),
}


class _Caller:
    """One episode's async code runs on the event loop, and its plain code in its own thread."""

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


def _require_arguments(complaint: str, function: Any, count: int) -> None:
    """Raise a UserError with `complaint` unless a function accepts `count` positional arguments."""
    try:
        inspect.signature(function).bind(*[None] * count)
    except TypeError as error:
        raise UserError(f"{complaint}: {error}") from None


def _keep_until_done(tasks: set[asyncio.Task[Any]]) -> None:
    task = asyncio.current_task()
    assert task
    tasks.add(task)
    task.add_done_callback(tasks.discard)


class InstanceHost:
    """Holds the instances of a user's environment class in a worker process, one an episode."""

    def __init__(self, key: str, kind: type, fingerprint: str) -> None:
        name = kind.__name__
        _require_arguments(f"{key}: {name}() must work without arguments", kind, 0)
        for method, argument in (("reset", "row"), ("step", "message")):
            found = inspect.getattr_static(kind, method, None)
            if inspect.isfunction(found) or found is None:
                complaint = f"{key}: {name} needs a method {method}(self, {argument})"
                _require_arguments(complaint, found, 2)
        self._key = key
        self._kind: Any = kind
        # A pickle may name a folder or a container that `close` has since removed. Only the
        # class's author knows, and says so by defining __getstate__.
        self._is_saved = any("__getstate__" in vars(base) for base in kind.__mro__[:-1])
        self.description = {
            "has_instances": True,
            "has_tools": bool(getattr(kind, "tools", None)),
            "is_saved": self._is_saved,
            "fingerprint": fingerprint,
        }
        self._callers: dict[int, _Caller] = {}
        self._instances: dict[int, Any] = {}
        self._running: set[asyncio.Task[Any]] = set()
        self._unread_keys: set[str] = set()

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
        schemas = self._tool_schemas(instance)
        if result is None:
            return Reply([], tools=schemas)
        try:
            return Reply(sendable(checked_messages(result), most_chars), tools=schemas)
        except ValueError as error:
            return f"reset returned {result!r:.200}, not None or a list of messages: {error}"

    def _tool_schemas(self, instance: Any) -> list[dict[str, Any]] | None:
        own = getattr(instance, "tools", None)
        if isinstance(own, list | tuple):
            own = [tools.schema(t, self._key) if inspect.isroutine(t) else t for t in own]
        # A class may keep something else under that name, such as a dict of its functions.
        return tool_schemas(own) if isinstance(own, list | str) else None

    async def step(self, episode: int, message: dict[str, Any], most_chars: int) -> Reply | str:
        result = await self._callers[episode](self._instances[episode].step, message)
        returned = f"step returned {result!r:.200}"
        mistake = _misnamed_keys(result) if isinstance(result, Mapping) else None
        if mistake:
            return Reply(mistake=mistake)
        if not isinstance(result, Mapping) or not any(key in result for key in _STEP_KEYS):
            return f"{returned}, not a dict with messages, reward and done"

        given = {key: value for key, value in result.items() if value is not None}
        numbers = named_numbers({"reward": 0} | given, "reward")
        if isinstance(numbers, str):
            return f"{returned}, whose reward is no finite number"
        self._name_unread({str(key) for key in given} - {*numbers, *_STEP_KEYS})
        numbers.pop("done", None)
        reward = numbers.pop("reward")
        if given.get("done"):
            return Reply(is_done=True, reward=reward, extras=numbers)
        try:
            messages = checked_messages(given.get("messages", []))
        except ValueError as error:
            return f"{returned}: {error}"
        return Reply(sendable(messages, most_chars), reward=reward, extras=numbers)

    def _name_unread(self, keys: set[str]) -> None:
        for key in sorted(keys - self._unread_keys):
            print(f"note: step's {key!r} is not read, since it is no number", file=sys.stderr)
        self._unread_keys |= keys

    async def save(self, episode: int) -> bytes:
        import cloudpickle

        return bytes(await self._callers[episode](cloudpickle.dumps, self._instances[episode]))

    async def restore(self, episode: int, state: bytes) -> None:
        """Unpickle a checkpoint's environment instance, or raise if it may no longer be valid."""
        instance = await self._make(episode, lambda: pickle.loads(state))
        if type(instance).__name__ != self._kind.__name__:
            raise TypeError("the saved environment is of another class")
        if self._is_saved:
            return
        # Checkpoints of format 2 hold pickles of any class. Mere numbers name no folder.
        if not all(isinstance(value, int | float | None) for value in vars(instance).values()):
            del self._instances[episode]  # the run that saved it has closed it
            raise TypeError("the saved environment's class has no __getstate__")

    async def close(self, episode: int) -> None:
        instance = self._instances.pop(episode, None)
        caller = self._callers.pop(episode, None)
        if caller and hasattr(instance, "close"):
            await caller(instance.close)

    async def shut_down(self, grace_s: float) -> None:
        """Close every open environment instance, since the run is over or the rank has died."""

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


def _misnamed_keys(result: Mapping[Any, Any]) -> str | None:
    """Explain which keys are misnamed in the dict that an environment's `step` returned, if any."""
    found = []
    for key, others in _OTHER_NAMES.items():
        is_needed = key not in result and not (key == "messages" and result.get("done"))
        if is_needed:
            found += [f"{other!r} in place of {key!r}" for other in others if other in result]
    if not found:
        return None
    return (
        f"step returned {', and '.join(found)}. Return a dict such as "
        '{"messages": [{"role": "user", "content": "..."}], "reward": 0.0, "done": False}.'
    )


class AgentHost:
    """Runs the user's agent in a worker process, once for each episode, and checks its reward."""

    def __init__(self, key: str, agent: Callable[..., Any], fingerprint: str) -> None:
        _require_arguments(f"{key}: it must be a function agent(row, base_url)", agent, 2)
        self.description = {"fingerprint": fingerprint}
        self._agent = agent
        self._running: set[asyncio.Task[Any]] = set()
        self._by_name = {"row", "base_url"} <= set(inspect.signature(agent).parameters)

    async def __call__(self, row: dict[str, Any], base_url: str) -> Reply | str:
        _keep_until_done(self._running)
        if self._by_name:
            result = await _Caller()(self._agent, row=row, base_url=base_url)
        else:
            result = await _Caller()(self._agent, row, base_url)
        return final_reply(result)

    async def shut_down(self, grace_s: float) -> None:
        """Cancel the running agents, which lets async ones run their `finally` blocks."""
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)
