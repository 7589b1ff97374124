"""The process in which users' code runs. It imports nothing heavy itself, so it starts at once."""

import ctypes
import json
import math
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

from megarl.compat import libraries
from megarl.envs import tools
from megarl.renderers.messages import is_message
from megarl.utils.errors import UserError
from megarl.utils.user_code import REWARD_ARGUMENTS, call, load_function, load_reward

Handler = Callable[..., Any]  # text that it returns is the reason why there is no result


def _as_number(value: Any) -> float | None:
    if isinstance(value, str | bytes):
        return None
    try:
        number = float(value)
    except (TypeError, ValueError):
        return None
    return number if math.isfinite(number) else None


def _numbers(result: Any) -> dict[str, float] | str:
    named = result if isinstance(result, Mapping) else {"score": result}
    numbers = {str(k): n for k, v in named.items() if (n := _as_number(v)) is not None}
    if "score" not in numbers:
        return f"it returned {result!r:.200}, not a finite number or a dict with one under 'score'"
    return numbers


class _ForGroups:
    """A batch reward, which gets the samples of one group."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __call__(self, samples: list[dict[str, Any]]) -> list[dict[str, float] | str] | str:
        lists = {f"{name}s": [sample[name] for sample in samples] for name in REWARD_ARGUMENTS}
        results = call(self.function, **lists)
        is_list = hasattr(results, "__len__") and not isinstance(results, str | Mapping)
        if not is_list or len(results) != len(samples):
            return f"it returned {results!r:.200}, not a list of {len(samples)} scores"
        return list(map(_numbers, results))


def _reward_function(setting: tuple[str, dict[str, Any]]) -> Handler:
    function, takes_lists = load_reward(*setting)
    if takes_lists:
        return _ForGroups(function)
    return lambda messages=None, **arguments: _numbers(call(function, **arguments))


def _reward_model(settings: tuple[str, str | None, str]) -> Handler:
    libraries.configure_libraries()
    from megarl.rewards.classifier import Classifier

    classifier = Classifier(*settings)
    return lambda messages, **_: _numbers(classifier.score(messages))


def _environment(reference: str) -> Handler:
    function = load_function("rollout.environment", reference, ("messages", "extra_info"))

    def handle(**arguments: Any) -> Any:
        result = call(function, **arguments)
        if result is None or (isinstance(result, list) and all(map(is_message, result))):
            return json.loads(json.dumps(result)), 0  # as a checkpoint would give it back
        return f"it returned {result!r:.200}, not None or a list of messages with role and content"

    return handle


def _tools(references: list[str]) -> Handler:
    by_name = tools.load(references)
    return lambda messages, **_: tools.answer(by_name, messages[-1]["content"])


_LOADERS: dict[str, Callable[[Any], Handler]] = {
    "reward.function": _reward_function,
    "reward.model": _reward_model,
    "rollout.environment": _environment,
    "rollout.tools": _tools,
}


def _live_as_long_as_the_rank() -> None:
    # A launcher signals whole process groups, and the rank needs its rewards until it has saved.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def _result(handler: Handler, arguments: dict[str, Any]) -> Any:
    try:
        return handler(**arguments)
    except Exception:
        return traceback.format_exc().rstrip()


def serve(connection: Connection) -> None:
    _live_as_long_as_the_rank()
    try:
        key, setting = connection.recv()
        handler = _LOADERS[key](setting)
        connection.send(isinstance(handler, _ForGroups))
        while True:
            connection.send(_result(handler, connection.recv()))
    except UserError as error:
        connection.send(str(error))
    except (EOFError, OSError):
        return


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
