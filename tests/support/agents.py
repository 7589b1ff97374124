"""What a user might write: environment classes, and agents on OpenAI's own client."""

import asyncio
import functools
import json
import os
import socket
import sqlite3
import subprocess
import threading
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor


def note(row, *words):
    with open(row["log"], "a") as log:
        log.write(json.dumps(words) + "\n")


def variety(text):
    return sum(map(ord, text or "")) % 7 / 7


class Counter:
    """Three turns, each with a reward. A checkpoint can keep its state."""

    def __getstate__(self):
        return vars(self)

    def reset(self, row):
        self.row, self.name, self.turn = row, uuid.uuid4().hex, 0
        note(row, "reset", self.name)
        return [{"role": "user", "content": f"count {row['seed']}"}]

    def count(self):
        self.turn += 1
        return self.turn

    def step(self, message):
        turn, reward = self.count(), variety(message["content"])
        reply = [{"role": "user", "content": f"at {turn}"}]
        return {"messages": reply, "reward": reward, "done": turn == 3, "acc": reward > 0.5}

    def close(self):
        note(self.row, "close", self.name)


class Database(Counter):
    """Its connection cannot be pickled, and works only in the thread that opened it."""

    def __init__(self):
        self.connection = sqlite3.connect(":memory:")
        self.connection.execute("create table turns (x)")

    def count(self):
        self.connection.execute("insert into turns values (0)")
        return self.connection.execute("select count(*) from turns").fetchone()[0]


class Faulty(Counter):
    """Meets one fault for each row."""

    def reset(self, row):
        messages = super().reset(row)
        if row["seed"] == 0:
            raise KeyError("planted in reset")
        return messages

    def step(self, message):
        if self.row["seed"] == 1:
            note(self.row, "child", (child := subprocess.Popen(["sleep", "600"])).pid)
            child.wait()
        return {2: "nonsense", 3: {"reward": float("nan")}}.get(self.row["seed"]) or super().step(
            message
        )


class Toolbox:
    tools = ()

    async def reset(self, row):
        self.tools = [{"name": f"tool{row['seed']}", "parameters": {"type": "object"}}]

    async def step(self, message):
        (call,) = message["tool_calls"]
        reward = json.loads(call["function"]["arguments"])["x"]
        return {
            "messages": [{"role": "tool", "content": call["function"]["name"]}],
            "reward": reward,
        }


def post(base_url, body, route="chat/completions"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(f"{base_url}/{route}", data) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


HELLO = {"messages": [{"role": "user", "content": "hello"}]}


def twice(row, base_url):
    note(row, "url", base_url)
    first = post(base_url, HELLO | {"max_tokens": 40})[1]["choices"][0]["message"]
    messages = [*HELLO["messages"], first, *HELLO["messages"]]
    return variety(post(base_url, {"messages": messages})[1]["choices"][0]["message"]["content"])


def misbehaves(row, base_url):
    """Meets one fault for each row."""
    note(row, "url", base_url)
    if row["seed"] == 0:
        return 1.0
    post(base_url, HELLO | {"max_tokens": 3})
    if row["seed"] == 1:
        note(row, "child", (child := subprocess.Popen(["sleep", "600"])).pid)
        child.wait()
    if row["seed"] == 2:
        raise SystemExit("planted in the agent")
    if row["seed"] == 4:
        threading.Timer(0.3, lambda: note(row, "late", *post(base_url, HELLO))).start()
    return None if row["seed"] == 3 else 1.0


def probes(row, base_url):
    """Tries the API's corners, and notes what comes back."""
    import openai

    client = openai.OpenAI(base_url=base_url, api_key="any")
    note(row, "models", [model.id for model in client.models.list()], os.getpid())
    long = {"messages": [{"role": "user", "content": "x" * 5000}]}
    for body in (b"{", {"messages": []}, HELLO | {"n": 2}, long, b" " * (16 * 2**20 + 1)):
        status, answer = post(base_url, body)
        note(row, "error", status, answer["error"]["code"])
    note(row, "guess", post(base_url.replace("/v1", "x/v1"), HELLO)[0])

    address, path = base_url.removeprefix("http://").split("/", 1)
    host, port = address.split(":")
    body = json.dumps({"messages": [{"role": "user", "content": "never read"}]})
    with socket.create_connection((host, int(port))) as hasty:
        head = f"POST /{path}/chat/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}"
        hasty.sendall(f"{head}\r\n\r\n{body}".encode())
    time.sleep(0.1)

    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    options = {"model": "m", "tools": tools, "stream_options": {"include_usage": True}}
    with client.chat.completions.stream(**HELLO, **options) as stream:
        reply = stream.get_final_completion()
    note(row, "stream", reply.model_dump(exclude_none=True))
    message = reply.choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "done"}
    messages = [*HELLO["messages"], message.model_dump(), result]
    reply = client.chat.completions.create(model="m", messages=messages, tools=tools, stop="ell m")
    note(row, "stop", reply.choices[0].message.content, reply.choices[0].finish_reason)
    client.chat.completions.create(model="m", **HELLO)  # past the limit, which raises


async def impatient(row, base_url):
    import openai

    client = openai.AsyncOpenAI(base_url=base_url, api_key="any", timeout=1, max_retries=0)
    await asyncio.sleep(0)
    return variety(
        (await client.chat.completions.create(model="m", **HELLO)).choices[0].message.content
    )


_SANDBOX = threading.Lock()


def ask(base_url, *messages, **options):
    """Returns the reply's choice, and raises on an error as a client would."""
    status, body = post(base_url, {"messages": list(messages) or HELLO["messages"]} | options)
    if status != 200:
        raise RuntimeError(body["error"]["message"])
    return body["choices"][0]


def said(text, role="user"):
    return {"role": role, "content": text}


def by_habit(row, base_url):
    """Behaves as the row says."""
    call = functools.partial(ask, base_url)
    match row["habit"]:
        case "loses":
            call()
            return -1
        case "never_ends":
            while True:
                call()
        case "retries" | "waits_and_retries":
            while True:
                post(base_url, HELLO)
                time.sleep(0.1 if row["habit"] == "waits_and_retries" else 0)
        case "gives_up":
            while post(base_url, HELLO)[0] == 200:
                pass
            return -2
        case "parses":
            return json.loads(call(said("ramble"))["message"]["content"])
        case "brief":
            call(max_tokens=1)
        case "fans_out":
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(lambda number: call(said(f"part {number}")), range(8)))
        case "ends_with_assistant":
            messages = [said("hello"), said("mine", "assistant")]
            call(*messages, call(*messages)["message"])
        case "counts_calls":
            tools = [{"type": "function", "function": {"name": "f", "parameters": {}}}]
            parallel = call(tools=tools)["message"]["tool_calls"]
            single = call(tools=tools, parallel_tool_calls=False)["message"]["tool_calls"]
            return {"score": 0, "parallel": len(parallel), "single": len(single)}
        case "branches":
            start = [said("hello"), call()["message"]]
            call(*start, said("left"))
            call(*start, said("right"))
        case "holds_the_sandbox":
            with _SANDBOX:
                call()
    return 1
