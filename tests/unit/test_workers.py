"""Users' code in its worker processes: signals, children, concurrency and output."""

import os
import signal
import subprocess
import sys
import time

import pytest

from megarl.config import RewardConfig, RolloutConfig
from megarl.envs.instances import Instance
from megarl.envs.registry import open_environment
from megarl.rewards.reward import open_reward
from tests.support.runs import has_ended, wait_until
from tests.support.scoring import scores_of
from tests.support.worlds import ROOT

CODE = """
import asyncio, multiprocessing, os, signal, subprocess, sys, time

def terminates(**_):
    child = subprocess.Popen(["sleep", "60"])
    child.terminate()
    return child.wait() == -signal.SIGTERM

def pools(**_):
    with multiprocessing.Pool(2) as pool:
        pool.apply_async(time.sleep, [60])
        return sum(pool.map(abs, [-1, -2]))

def outlasts_the_launchers_signals(**_):
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):
        os.kill(os.getpid(), number)
    return asyncio.run(asyncio.sleep(0, 1))

def hangs(solution_str=None, messages=None, **_):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    with open(solution_str or messages, "w") as file:
        file.write(str(child.pid))
    time.sleep(600)

async def hangs_later(**arguments):
    await asyncio.to_thread(hangs, **arguments)

arrived = []

async def meets(**_):
    arrived.append(1)
    while len(arrived) < 64:
        await asyncio.sleep(0.01)
    return 1

async def blocks(**_):
    time.sleep(0.25)
    return 1

lock = asyncio.Lock()

async def queues(**_):
    async with lock:
        return await asyncio.sleep(0.25, 1)

def prints(**_):
    print("to stdout")
    print("to stderr", file=sys.stderr)
    os._exit(1)

class SlowToStart:
    def reset(self, row):
        time.sleep(0.5)
        self.file = row["file"]

    def step(self, message): ...

    def close(self):
        open(self.file, "w").close()

def floods(messages, extra_info):
    return [{"role": "tool", "content": "x" * 10**7}]
"""


@pytest.fixture
def reward_of(tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    rewards = []

    def make(name, **settings):
        rewards.append(
            open_reward(RewardConfig(f"{tmp_path}/mine.py:{name}", workers=1, **settings))
        )
        return rewards[-1]

    yield make
    for reward in rewards:
        reward.close()


def is_gone(file):
    return has_ended(int(file.read_text()))


@pytest.mark.parametrize(
    ("name", "value"), [("terminates", 1), ("pools", 3), ("outlasts_the_launchers_signals", 1)]
)
def test_signals_reach_a_rewards_children_and_spare_the_reward(reward_of, name, value):
    score = scores_of(reward_of(name), [""])[0]
    assert (score.value, score.failure) == (value, None)


@pytest.mark.parametrize("name", ["hangs", "hangs_later"])
def test_a_time_out_ends_the_rewards_children(reward_of, tmp_path, name):
    score = scores_of(reward_of(name, timeout_s=1), [str(tmp_path / "pid")])[0]
    assert "no answer within 1 s" in score.failure
    wait_until(lambda: is_gone(tmp_path / "pid"), timeout=10)


def test_a_time_out_ends_an_environments_children(reward_of, tmp_path):
    config = RolloutConfig(environment=f"{tmp_path}/mine.py:hangs", tool_timeout_s=1)
    assert open_environment(config).ask(str(tmp_path / "pid"), None).result().failure
    wait_until(lambda: is_gone(tmp_path / "pid"), timeout=10)


def test_a_killed_rank_takes_the_rewards_children_along(reward_of, tmp_path):
    program = (
        "import functools; from megarl.utils.user_code import load_object\n"
        "from megarl.workers.pool import Workers\n"
        f"load = functools.partial(load_object, 'reward', '{tmp_path}/mine.py:hangs')\n"
        "reward = Workers('reward', load, 1, 600, '')\n"
        f"reward.submit_call({{'solution_str': '{tmp_path}/pid'}}, str).result()"
    )
    rank = subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, start_new_session=True)
    wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text(), timeout=60)
    os.killpg(rank.pid, signal.SIGKILL)
    rank.wait()
    wait_until(lambda: is_gone(tmp_path / "pid"), timeout=10)


def test_one_process_awaits_64_calls_at_once(reward_of):
    reward = reward_of("meets")
    assert [score.value for score in scores_of(reward, [""] * 64)] == [1] * 64


@pytest.mark.parametrize("name", ["blocks", "queues"])
def test_async_calls_that_wait_for_each_other_have_a_time_limit_each(reward_of, name):
    reward = reward_of(name, timeout_s=1.5)
    assert [score.failure for score in scores_of(reward, [""] * 8)] == [None] * 8


def test_what_a_reward_prints_is_logged_even_if_it_dies(reward_of, tmp_path):
    reward = reward_of("prints")
    reward.log = tmp_path / "logs" / "reward.log"
    assert "exit code 1" in scores_of(reward, [""])[0].failure
    assert reward.log.read_text() == "to stdout\nto stderr\n"


def test_the_runs_end_waits_for_reset_before_it_closes(reward_of, tmp_path):
    environment = open_environment(RolloutConfig(environment=f"{tmp_path}/mine.py:SlowToStart"))
    Instance(environment).reset({"file": str(tmp_path / "closed")}, 9)
    time.sleep(0.1)
    environment.close()
    assert (tmp_path / "closed").exists()


def test_a_huge_reply_never_reaches_the_step_loop(reward_of, tmp_path):
    environment = open_environment(RolloutConfig(environment=f"{tmp_path}/mine.py:floods"))
    reply = environment.ask([], None).result()
    environment.close()
    assert reply.messages is None and not reply.failure
