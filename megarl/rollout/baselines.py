"""Drives vLLM in its two usual ways, as baselines for `megarl bench rollout`."""

import asyncio
import os
from collections.abc import Sequence
from typing import Any
from unittest import mock

from vllm import AsyncEngineArgs
from vllm.v1.engine.async_llm import AsyncLLM

from megarl.distributed import device
from megarl.rollout.engine import VllmEngine, prompt_of, sampling_params
from megarl.rollout.replica import Request
from megarl.utils.errors import UserError

_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


def _text_prompt(request: Request) -> Any:
    if request.images:  # `LLM.generate` would drop them without a word
        raise UserError("the back ends blocking and zmq take no images. Name others in --backends.")
    return prompt_of(request)


def generate_blocking(engine: VllmEngine, requests: Sequence[Request]) -> int:
    """Run the requests in one call of vLLM's `LLM.generate`, and return the tokens sampled.

    All ranks of a replica call this together.
    """
    params = [sampling_params(r, engine.with_log_probs, stream=False) for r in requests]
    outputs = engine.llm.generate(list(map(_text_prompt, requests)), params, use_tqdm=False)
    engine.clear_cache()
    return sum(len(output.outputs[0].token_ids) for output in outputs)


class RemoteEngine:
    """Wraps vLLM's asynchronous engine, in its own processes, as a benchmark baseline."""

    def __init__(self, arguments: dict[str, Any], with_log_probs: bool) -> None:
        self._with_log_probs = with_log_probs
        self._events = asyncio.Runner()
        size = arguments["tensor_parallel_size"]
        first = int(os.environ["LOCAL_RANK"])
        arguments = arguments | {"distributed_executor_backend": "mp" if size > 1 else "uni"}
        outside = {k: v for k, v in os.environ.items() if not k.startswith(_LAUNCHER_VARIABLES)}
        outside |= device.subprocess_environment(range(first, first + size))

        async def start() -> Any:
            return AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments))

        with mock.patch.dict(os.environ, outside, clear=True):
            self._engine = self._events.run(start())

    def generate(self, requests: Sequence[Request]) -> int:
        """Run all requests to their end, and return the number of tokens sampled."""

        async def one(request: Request) -> int:
            params = sampling_params(request, self._with_log_probs, stream=False)
            outputs = self._engine.generate(_text_prompt(request), params, request.id)
            return sum([len(output.outputs[0].token_ids) async for output in outputs])

        async def every() -> int:
            tokens = sum(await asyncio.gather(*map(one, requests)))
            await self._engine.reset_prefix_cache()
            return tokens

        return self._events.run(every())

    def close(self) -> None:
        """Shut down the asynchronous engine's processes and its event loop."""
        self._engine.shutdown()
        self._events.close()
