"""Chooses the kind of environment that a config asks for."""

import functools

from megarl.config import RolloutConfig
from megarl.config.schema.rollout import ENVIRONMENT_NAMES
from megarl.envs import loading
from megarl.envs.base import Environment, Setup
from megarl.envs.function import FunctionEnvironment
from megarl.envs.instances import ClassEnvironment
from megarl.envs.single_turn import SingleTurn
from megarl.envs.tool_use import ToolUse

_REGISTERED: dict[str, type[Environment]] = {}


def register_environment(name: str, kind: type[Environment]) -> None:
    """Make a new kind of environment available as `rollout.environment=<name>`.

    Call this on every rank before the config is loaded. The kind is made with a `Setup`, and its
    `play` runs in the rank's own process, between engine steps.
    """
    _REGISTERED[name] = kind
    if name not in ENVIRONMENT_NAMES:
        ENVIRONMENT_NAMES.append(name)


def open_environment(
    config: RolloutConfig,
    given: bytes | None = None,
    key_prefix: str = "",
    *,
    model_name: str = "policy",
    speaks: bool = True,
) -> Environment:
    """Create the environment that a `rollout` config names, by default the single-turn one.

    `Setup` describes the arguments. The caller has to close the result.
    """
    setup = Setup(config, given, key_prefix, model_name, speaks)
    if config.agent:
        from megarl.envs.agent.environment import AgentEnvironment  # aiohttp is slow to import

        return AgentEnvironment(setup)
    if config.agent_command:
        from megarl.envs.program.environment import ProgramEnvironment

        return ProgramEnvironment(setup)
    if config.has_tools:
        return ToolUse(setup)
    if not config.environment:
        return SingleTurn(setup)
    if config.environment in _REGISTERED:
        return _REGISTERED[config.environment](setup)

    # Only a worker process imports the user's file, so it says what the name refers to.
    load = functools.partial(loading.for_environment, reference=given or config.environment)
    workers = setup.workers("environment", load, cleans_up=True)
    try:
        has_instances = workers.description.get("has_instances")
    except BaseException:
        workers.close()
        raise
    if has_instances:
        return ClassEnvironment(setup, workers)
    return FunctionEnvironment(setup, workers)
