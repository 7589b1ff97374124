"""Rewards that call a judge, in each form. All but `with_openai` need only light imports."""

import asyncio
import json
import time
import urllib.request
from pathlib import Path


def post(url, text, **fields):
    body = json.dumps({"messages": [{"role": "user", "content": text}], **fields}).encode()
    request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return json.load(reply)


def ask(judge_url, text, **fields):
    reply = post(f"{judge_url}/chat/completions", text, **fields)
    return reply["choices"][0]["message"]["content"]


def of_a_sample(data_source, solution_str, ground_truth, extra_info, judge_url):
    return float(ask(judge_url, solution_str))


def of_a_batch(solution_strs, judge_url, **_):
    return [float(ask(judge_url, text)) for text in solution_strs]


async def as_in_trl(completions, judge_url):
    return [float(await asyncio.to_thread(ask, judge_url, text)) for text in completions]


def by_its_keywords(completions, **keywords):
    return [float(ask(keywords["judge_url"], text)) for text in completions]


def without_judge(solution_str, **keywords):
    return len(keywords)


def optional(solution_str, judge_url="", **_):
    return len(judge_url)


def url_lengths(completions, judge_url):
    return list(map(len, judge_url))


def slow(solution_str, judge_url, **_):
    time.sleep(0.3)
    return float(ask(judge_url, solution_str))


def swallowing(solution_str, judge_url, **_):
    try:
        return float(ask(judge_url, solution_str))
    except OSError:
        return 0.0


def quoting_the_url(solution_str, judge_url, **_):
    raise OSError(f"cannot reach {judge_url}")


def capitals(solution_str, judge_url, **_):
    """The judge only repeats the answer. Some calls take long enough to outlast their rollout."""
    repeated = ask(judge_url, solution_str, seconds=0.2 * (len(solution_str) % 2))
    return sum(map(str.isupper, repeated))


async def with_openai(solution_str, judge_url, record, **_):
    """The log-prob of the judge's likeliest first token. Each call is appended to `record`."""
    from openai import AsyncOpenAI

    async with AsyncOpenAI(base_url=judge_url, api_key="any") as client:
        reply = await client.chat.completions.create(
            model="gpt-4o",
            messages=[{"role": "user", "content": solution_str}],
            max_tokens=2,
            temperature=0,
            logprobs=True,
            top_logprobs=2,
        )
    score = reply.choices[0].logprobs.content[0].logprob
    with Path(record).open("a") as file:
        file.write(json.dumps({"text": solution_str, "score": score, "url": judge_url}) + "\n")
    return score
