"""Plays episodes with real environments, rewards and templates, on a scripted engine."""

import time
from dataclasses import dataclass, field

from megarl.config import DataConfig, RewardConfig, RolloutConfig
from megarl.config.lengths import length_limits
from megarl.data.loading import TRAIN, Reading, make_prompts, read_rows
from megarl.envs.registry import open_environment
from megarl.rewards.reward import open_reward
from megarl.rollout.replica import Delta
from megarl.rollout.runner import EpisodeRunner
from megarl.rollout.sampling import make_sampling
from megarl.tasks.task import Task
from megarl.utils.user_code import pickled


@dataclass
class Stage:
    """Makes tasks, and is the engine of their runners. `says` maps a prompt's text to the turn."""

    renderer: object
    says: object = lambda prompt: "ok"
    opened: list = field(default_factory=list)
    requests: list = field(default_factory=list)  # all that the engine has been given
    decoding: dict = field(default_factory=dict)

    def task(self, records, name="default", reward=None, prefix="", **keys):
        """`environment` and `agent` may be objects, as for `megarl.train`."""
        given = None
        for key in ("environment", "agent"):
            if callable(keys.get(key)):
                given = pickled(key, keys[key])
                keys[key] = "given.py:object"
        config = RolloutConfig(**{"n": 2, "episode_workers": 1, "tool_workers": 1} | keys)
        environment = open_environment(config, given, prefix)
        self.opened.append(environment)
        environment.check()
        if reward:
            reward = open_reward(RewardConfig(workers=1), pickled("reward.function", reward))
            self.opened.append(reward)
        limits = length_limits(config, None, 100_000, 4096)
        sampling = make_sampling(config, limits, self.renderer, environment, seed=0)
        form = "columns" if environment.writes_prompt else "prompts"
        rows = read_rows(TRAIN, DataConfig(), Reading(form, passes_columns=True), None, records)
        prompts = make_prompts(
            TRAIN, rows, DataConfig(), self.renderer, limits.prompt, None, is_training=False, seed=0
        )
        return Task(name, prompts, self.renderer, environment, reward, sampling)

    def play(self, *tasks, groups=None, **options):
        """Play one group for each row of the first task, in each task. Returns the runner."""
        runner = EpisodeRunner(tasks)
        self.roll_out(runner, groups or range(len(tasks[0].prompts) * len(tasks)), **options)
        return runner

    def roll_out(self, runner, groups, version=0, steps=None, capped=False, lockstep=False):
        """Run until every group is reported, or for so many engine steps. Returns their states."""
        shares = {task.name: len(task.prompts) * task.sampling.n for task in runner.tasks}
        runner.begin(version, shares)
        for group in groups:
            runner.start(group, capped)
        states = {}
        deadline = time.monotonic() + 60
        while len(states) < len(groups) and steps != 0:
            assert time.monotonic() < deadline, "the episodes never end"
            self._command(runner)
            if self.decoding and steps:
                steps -= 1
            runner.absorb(self._step())
            runner.collect(None if lockstep else 0.0 if self.decoding else 0.01)
            states |= dict(runner.take_events())
        for id in runner.take_cancelled():
            del self.decoding[id]
        drained = [(id, new) for id, (_, _, new) in self.decoding.items() if new]
        runner.absorb(Delta(id, new, [0.0] * len(new), None, 0) for id, new in drained)
        runner.release()
        self.decoding.clear()
        runner.warn_of_failures()
        return states

    def _command(self, runner):
        for id in runner.take_cancelled():
            del self.decoding[id]
        for request in runner.turns.take_requests():
            self.requests.append(request)
            text = self.renderer.decode(request.tokens, False)
            prompt, _, begun = text.rpartition("assistant\n")
            rest = self.says(prompt)[len(begun) :]
            tokens = self.renderer.tokenizer.encode(rest, add_special_tokens=False)
            self.decoding[request.id] = request, [*tokens, request.stop_ids[0]], []

    def _step(self):
        ended = []
        for id, (request, left, new) in list(self.decoding.items()):
            new.append(left.pop(0))
            if not left or len(new) == request.max_tokens:
                del self.decoding[id]
                ended.append(Delta(id, new, [0.0] * len(new), "length" if left else "stop", 0))
        return ended

    def close(self):
        for each in self.opened:
            each.close()


def episodes_of(runner):
    return [episode for _, group in sorted(runner.groups.items()) for episode in group.episodes]
