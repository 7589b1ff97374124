"""The same episodes as an environment class and as agents: four turns, each with a slow tool."""

import asyncio
import functools
import random

TURNS = 4


async def tool(seed, turn):
    await asyncio.sleep(random.Random(f"{seed} {turn}").uniform(0.1, 2))
    return {"role": "user", "content": f"result {turn}"}


class Episode:
    async def reset(self, row):
        self.seed, self.turn = row["seed"], 0
        return [{"role": "user", "content": f"task {self.seed}"}]

    async def step(self, message):
        self.turn += 1
        reply = await tool(self.seed, self.turn)
        return {"messages": [reply], "reward": len(message["content"]), "done": self.turn == TURNS}


@functools.cache
def client():
    """One for the process, as docs/agents.md advises."""
    import openai

    return openai.AsyncOpenAI(api_key="any")


async def agent(row, base_url):
    own, reward = client().with_options(base_url=base_url), 0
    messages = [{"role": "user", "content": f"task {row['seed']}"}]
    for turn in range(1, TURNS + 1):
        reply = await own.chat.completions.create(model="policy", messages=messages)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        reward += len(messages[-1]["content"])
        messages.append(await tool(row["seed"], turn))
    return reward


async def agent_that_streams(row, base_url):
    own, reward = client().with_options(base_url=base_url), 0
    messages = [{"role": "user", "content": f"task {row['seed']}"}]
    for turn in range(1, TURNS + 1):
        stream = await own.chat.completions.create(model="policy", messages=messages, stream=True)
        text = "".join([chunk.choices[0].delta.content or "" async for chunk in stream])
        messages += [{"role": "assistant", "content": text}, await tool(row["seed"], turn)]
        reward += len(text)
    return reward


async def agent_with_its_own_client(row, base_url):
    client.cache_clear()
    async with client():
        return await agent(row, base_url)


@functools.cache
def session():
    import aiohttp

    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def agent_on_aiohttp(row, base_url):
    """With a client that takes little time itself, which leaves the endpoint's own cost."""
    messages, reward = [{"role": "user", "content": f"task {row['seed']}"}], 0
    for turn in range(1, TURNS + 1):
        body = {"model": "policy", "messages": messages}
        async with session().post(f"{base_url}/chat/completions", json=body) as response:
            messages.append((await response.json())["choices"][0]["message"])
        reward += len(messages[-1]["content"])
        messages.append(await tool(row["seed"], turn))
    return reward
