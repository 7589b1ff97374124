"""An engine that follows a script, for testing the step loop's decisions without a model."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field

from megarl.algorithms import find_algorithm
from megarl.config import load_config
from megarl.data.store import Row
from megarl.envs.registry import open_environment
from megarl.rollout.kv_cache import CacheSize, CacheUse
from megarl.rollout.replica import Delta
from megarl.rollout.sampling import Sampling
from megarl.rollout.scheduler import training_rules
from megarl.rollout.stream import RolloutStream
from megarl.rollout.worker import RolloutWorker, replica_mesh
from megarl.tasks.task import Task
from megarl.types import Score
from megarl.workers.failures import FailureRate

STOP, FILL = 1, 7
N = 3
LIMIT = 16


@dataclass(frozen=True)
class ScriptedSampling(Sampling):
    def request_seed(self, id, episode):
        return id[1]  # tells the engine which of a group's samples it is


@dataclass
class ScriptedEngine:
    """Ends a sample after its scripted length. A log-prob tells the version and the position."""

    lengths: list[int]
    delay_s: float = 0.0
    fill: int = FILL
    version: int = 0
    running: dict = field(default_factory=dict)
    log: list = field(default_factory=list)
    produced: int = 0
    n: int = N
    prompt_length: int = 2
    cache_size: CacheSize = field(default_factory=CacheSize)
    cache_use: CacheUse = field(default_factory=CacheUse)
    headroom: float = 0.0

    @property
    def busy(self):
        return bool(self.running)

    def add(self, request):
        self.log.append(("add", request))
        self.running[request.id] = request, []

    def keep_free(self, share):
        self.headroom = share

    def abort(self, ids):
        self.log.append(("abort", list(ids)))
        for request_id in ids:
            del self.running[request_id]

    def routes(self, request_id):
        return None

    def cancel(self, request_id):
        del self.running[request_id]

    def clear_cache(self):
        assert not self.running
        self.log.append(("clear", None))

    def step(self):
        time.sleep(self.delay_s)
        self.log.append(("step", None))
        return [self._advance(*entry) for entry in list(self.running.values())]

    def drain(self):
        return []

    def _advance(self, request, new):
        length = scripted_length(self.lengths, request.tokens[1], request.seed, self.n)
        sampled = len(request.tokens) - self.prompt_length + len(new) + 1
        new.append(STOP if sampled == length else self.fill)
        finish = (
            "stop" if sampled == length else "length" if len(new) == request.max_tokens else None
        )
        if finish:
            del self.running[request.id]
        self.produced += 1
        return Delta(request.id, new[-1:], [log_prob(self.version, sampled)], finish, 0)


def scripted_length(lengths, group, index, n=N):
    return lengths[(group * n + index) % len(lengths)]


def log_prob(version, sampled):
    return -version - sampled / 64


class ScriptedData:
    """Prompts, tokenizer and reward in one. A score is the length, or 0 in a `constant` group."""

    seconds, takes_groups = 0.0, False
    longest = 2  # the length of every prompt

    def __init__(self, constant):
        self.failure_rate, self.constant = FailureRate("", "", 0, ""), constant

    def __len__(self):
        return len(self.constant)

    def index(self, position):
        return position % len(self)

    def skips(self, position):
        return False

    def tokens(self, position):
        return [
            STOP,
            position,
            *[FILL] * (self.longest - 2),
        ]  # a stop id in a prompt must not count

    def images(self, position):
        return []

    def row(self, position):
        return Row(position, [], position, "script", None, "")

    def decode(self, tokens, skip_special=True):
        return "x" * len(tokens)

    def answer_of(self, context, text):
        return text

    def submit(self, row, transcripts):
        futures = [Future() for _ in transcripts]
        is_constant = self.constant[row.ground_truth % len(self.constant)]
        for future, transcript in zip(futures, transcripts, strict=True):
            future.set_result(Score(0.0 if is_constant else float(len(transcript.text))))
        return futures


def scripted_task(config, sampling, constant=(False,)):
    data = ScriptedData(constant)
    grade = find_algorithm(config.algorithm.name).grader(config, sampling.response_limit)
    return Task("default", data, data, open_environment(config.rollout), data, sampling, grade)


def scripted_stream(mesh, engine, overrides, constant=(False,), n=N, limit=LIMIT, prompt_length=2):
    config = load_config(None, overrides)
    task = scripted_task(config, ScriptedSampling(n, 1.0, limit, 10**6, (STOP,), seed=0), constant)
    task.prompts.longest = prompt_length
    algorithm, partial = config.algorithm, config.rollout.partial
    max_dropped = algorithm.max_dropped_batches if algorithm.filter_groups else None
    return RolloutStream(
        RolloutWorker(mesh, engine, config.rollout, task.renderer.decode),
        [task],
        [1],
        training_rules(config.data.batch_size, partial, max_dropped),
        partial,
        algorithm.retry_probability if algorithm.skip_constant_prompts else None,
    )


mesh_of = replica_mesh
