"""Trains an agent that is written with the OpenAI Agents SDK. Needs the extra `agents`.

python examples/agents_sdk.py [key=value ...], or the same under torchrun.
"""

import random
import sys
from typing import Any

import megarl


async def agent(row: dict[str, Any], base_url: str) -> dict[str, float]:
    import agents
    import openai

    agents.set_tracing_disabled(True)  # or the SDK would send each episode to OpenAI
    looked_up = []

    def stock(item: str) -> int:
        """Gives the number of pieces of an item that are in stock."""
        looked_up.append(item)
        return int(row["stock"].get(item, 0))

    async with openai.AsyncOpenAI(base_url=base_url, api_key="any") as client:
        model = agents.OpenAIResponsesModel("policy", client)
        tools = [agents.function_tool(stock)]
        clerk = agents.Agent("clerk", instructions="Give a number.", tools=tools, model=model)
        try:
            result = await agents.Runner.run(clerk, f"How many {row['item']} are in stock?")
        except agents.ModelBehaviorError:  # such as a call of a tool that does not exist
            return {"score": 0.0, "lookups": len(looked_up)}
    is_right = str(row["stock"][row["item"]]) in str(result.final_output)
    return {"score": is_right, "lookups": len(looked_up)}


if __name__ == "__main__":
    rng = random.Random(0)
    items = ["bolts", "nuts", "nails"]
    keys = [
        "model.path=Qwen/Qwen3-0.6B",
        "trainer.output_dir=outputs/agents_sdk",
        "rollout.max_total_length=2048",
    ]
    megarl.train(
        megarl.load_config(None, [*keys, *sys.argv[1:]]),
        train_data=[
            {"item": rng.choice(items), "stock": {item: rng.randint(10, 999) for item in items}}
            for _ in range(1000)
        ],
        agent=agent,
    )
