"""Drives an engine in the ranks' processes from the test's, where transformers is unpatched."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from megarl.config import load_config
from megarl.rollout.replica import Request

LONGEST_SEQUENCE = 128
KEYS = [
    "model.dtype=bfloat16",
    "rollout.sleep=true",
    "rollout.kv_cache_gb=0.02",
    "rollout.engine_kwargs.max_num_seqs=4",
    "rollout.engine_kwargs.max_num_batched_tokens=48",  # so that prefill is chunked
]
_TIMEOUT_S = 600

_engine = None  # in a rank's process


@dataclass
class Answer:
    """Holds a request and what the engine has delivered for it so far."""

    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    routes: np.ndarray | None = None

    @property
    def sequence(self):
        return self.request.tokens + self.tokens


class RemoteEngine:
    """Calls the methods of `VllmEngine` on all ranks, and returns the first rank's result."""

    def __init__(self, ranks, folder, keys=()):
        self.ranks = ranks
        self.answers = {}
        keys = [*KEYS, f"model.path={folder}", f"rollout.tensor_parallel={ranks.size}", *keys]
        ranks.run(_start, keys, timeout=_TIMEOUT_S)

    def __getattr__(self, method):
        return lambda *args: self.run(_call, method, *args)[0]

    def run(self, function, *args):
        """Return each rank's result of `function(engine, *args)`."""
        return self.ranks.run(_with_engine, function, *args, timeout=_TIMEOUT_S)

    def load(self, folder, adapter=None):
        """Load a model's weights, and return the warnings that a user would see."""
        return self.run(_load, folder, adapter)[0]

    def sleep_and_load(self, folder, adapter=None):
        """Go through one step of training as the engine sees it."""
        self.sleep()
        self.wake("weights")
        warnings = self.load(folder, adapter)
        self.wake("kv_cache")
        return warnings

    def ask(self, requests):
        """Add requests, and return their answers, which grow as the engine steps."""
        for request in requests:
            self.add(request)
            self.answers[request.id] = Answer(request)
        return [self.answers[request.id] for request in requests]

    def decode(self, steps=1000):
        """Take some steps and drain. All ranks must deliver the same tokens and log-probs."""
        deltas, *of_peers = self.run(_decode, steps)
        for theirs in of_peers:
            assert [delta[:4] for delta in theirs] == [delta[:4] for delta in deltas]
        for delta in deltas:
            answer = self.answers[delta.id]
            answer.tokens += delta.tokens
            answer.logprobs += delta.logprobs
            answer.cached_tokens = delta.cached_tokens
            answer.routes = delta.routes

    def sample(self, requests):
        answers = self.ask(requests)
        self.decode()
        return answers


def _with_engine(world, function, *args):
    return function(_engine, *args)


def _start(world, keys):
    from megarl import engines
    from megarl.build import load_job

    global _engine
    load = engines.EngineLoad(4, LONGEST_SEQUENCE)
    with load_job(load_config(None, keys), world, rows="none") as job:
        _engine = engines.start_engine(job, load, from_files=False)


def _call(engine, method, *args):
    return getattr(engine, method)(*args)


def _decode(engine, steps):
    deltas = []
    while steps and engine.busy:
        deltas += engine.step()
        steps -= 1
    deltas += engine.drain()
    last = {delta.id: index for index, delta in enumerate(deltas)}
    for id, index in last.items():
        if not deltas[index].finish:
            deltas[index] = deltas[index]._replace(routes=engine.routes(id))
    return deltas


def _load(engine, folder, adapter):
    from megarl.models import adapters
    from megarl.models.reader import WeightReader
    from tests.support.adapters import starting_from

    if adapter:
        weights = adapters.starting_policy(starting_from(folder, adapter), torch.bfloat16)
    else:
        reader = WeightReader(replace(engine.spec, folder=folder))
        weights = ((name, reader.read(name).bfloat16()) for name in engine.spec.tensor_shapes())
    warnings = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("vllm").addHandler(handler)
    try:
        engine.load_weights(weights)
    finally:
        logging.getLogger("vllm").removeHandler(handler)
    return warnings


def addresses(engine):
    """Return where each of vLLM's tensors lies. A CUDA graph would go on reading from there."""

    def of_model(model):
        tensors = [*model.named_parameters(), *model.named_buffers()]
        return {name: tensor.data_ptr() for name, tensor in tensors}

    return engine.vllm.apply_model(of_model)[0]


def parts(engine):
    """Return the names of vLLM's model runner, scheduler and attention back ends."""
    (runner,) = engine.vllm.collective_rpc(lambda worker: worker.model_runner)
    scheduler = engine.vllm.engine_core.engine_core.scheduler
    backends = {group.backend.get_name() for groups in runner.attn_groups for group in groups}
    return type(runner).__module__, type(scheduler).__name__, backends
