"""Starts vLLM's own OpenAI-compatible application for a judge, as `vllm serve` would."""

import contextlib
from typing import Any

from vllm import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.async_llm import AsyncLLM

from megarl.compat import vllm_models
from megarl.judge.gate import Application


async def start(architecture: str, arguments: dict[str, Any]) -> tuple[Any, Application]:
    """Load a model, and return its `AsyncLLM` with the ASGI application that serves it.

    Args:
        arguments: fields of `vllm.AsyncEngineArgs`.
    """
    # vLLM would inspect the class in a process that lacks our patches for a CPU's libraries.
    is_cpu = current_platform.is_cpu()
    with vllm_models.prepared(architecture) if is_cpu else contextlib.nullcontext():
        engine = AsyncLLM.from_engine_args(
            AsyncEngineArgs(**arguments), usage_context=UsageContext.OPENAI_API_SERVER
        )
    options = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    for name in ("model", "served_model_name", "disable_log_stats"):
        setattr(options, name, arguments[name])
    tasks = await engine.get_supported_tasks()
    application = build_app(options, tasks, engine.model_config)
    await init_app_state(engine, application.state, options, tasks)
    return engine, application
