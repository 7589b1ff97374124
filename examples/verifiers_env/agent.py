"""Plays one task of a `verifiers` taskset against the policy, and prints its reward.

It runs in a virtual environment of its own: see docs/agent-programs.md. Its arguments are the ids
of a taskset and of a harness, and the row's `seed` is the task's index.
"""

import asyncio
import gc
import json
import os
import sys


async def play(taskset: str, harness: str, index: int) -> dict[str, float | None]:
    import verifiers.v1 as vf
    from verifiers.v1.utils.loaders import load_environment

    # By default the harness would run in a paid sandbox. This runtime confines nothing, so choose
    # `docker` for a harness that runs the model's commands.
    agent = {"harness": {"id": harness}, "runtime": {"type": "subprocess"}}
    env = load_environment(vf.resolve_env_config({"taskset": {"id": taskset}, "agent": agent}))
    (task,) = env.taskset.include(idx=[index])
    client = vf.EvalClientConfig(
        base_url=os.environ["OPENAI_BASE_URL"], api_key_var="OPENAI_API_KEY"
    )
    context = vf.ModelContext(client=client, model="policy", sampling=vf.SamplingConfig())
    async with env.serving():
        episode = await env.run_episode(task, context)

    if not episode.ok:  # which is no reward of 0
        errors = episode.errors + [error for trace in episode.traces for error in trace.errors]
        sys.exit("\n".join(error.message for error in errors))
    (trace,) = episode.traces
    return {**trace.metrics, "score": trace.reward}


if __name__ == "__main__":
    gc.disable()  # every episode pays for the imports, and this makes them a third faster
    row = json.load(sys.stdin)
    print(json.dumps(asyncio.run(play(sys.argv[1], sys.argv[2], row["seed"]))))
    gc.freeze()
