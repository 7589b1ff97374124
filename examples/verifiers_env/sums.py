"""A `verifiers` taskset that needs no data set, and a harness that asks each question once.

Nothing here knows of megarl, so `vf-eval` can run it too.
"""

import itertools
import random
import re
from typing import Any

import httpx
import verifiers.v1 as vf

__all__ = ["OneCall", "Sums"]


class SumData(vf.TaskData):
    answer: int


class SumTask(vf.Task[SumData]):
    @vf.reward(weight=1.0)  # type: ignore[untyped-decorator]
    async def is_right(self, trace: vf.Trace) -> float:
        """Reward a reply whose last number is the sum."""
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [str(self.data.answer)])


class Sums(vf.Taskset[SumTask, vf.TasksetConfig]):
    def load(self) -> list[SumTask]:
        pairs = list(itertools.product(range(2, 50), repeat=2))
        random.Random(0).shuffle(pairs)
        rows = (SumData(prompt=f"What is {a} + {b}?", answer=a + b) for a, b in pairs)
        return [SumTask(row, self.config.task) for row in rows]


class OneCall(vf.Harness[vf.HarnessConfig]):
    """Calls the model from this process. The built-in harness `null` would start another."""

    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        body: dict[str, Any] = {
            "model": ctx.model,
            "messages": [{"role": "user", "content": data.prompt}],
        }
        headers = {"Authorization": f"Bearer {secret}"}
        async with httpx.AsyncClient(headers=headers, timeout=None) as client:
            response = await client.post(f"{endpoint}/chat/completions", json=body)
        return vf.ProgramResult(int(response.is_error), "", response.text)
