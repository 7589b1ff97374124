"""Holds the checks of `megarl selftest`.

All ranks call each one together, and it returns what it measured on this rank.
"""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

import torch

from megarl.config import Config
from megarl.diagnostics.selftest.models import plain_results, random_sequences
from megarl.distributed import device
from megarl.distributed.runtime import sharing
from megarl.distributed.world import World
from megarl.models.storage import as_stored
from megarl.policy import Policy
from megarl.run import train
from megarl.types import Metrics, Sequence

PROMPTS = [f"Prompt number {number}, " + "and some more words " * 2 for number in range(8)]
_PHASES = ("update_weights", "gen", "update_actor")
_ENGINE_GAPS = (1e-3, 0.05)  # of log-probs, in float32 and in bfloat16
_ROUTING_STATS = ("routed_tokens", "router_disagreement", "routed_differently")
_CYCLES = 5
_MIB = 2**20


class Measure(NamedTuple):
    """A measure is one number that a selftest check found, with the limit that it must keep."""

    name: str
    value: float
    limit: float | None = None  # None for a time, which is only reported
    is_floor: bool = False  # the value must reach the limit, not stay under it

    @property
    def holds(self) -> bool:
        """Return whether a selftest measurement is within its limit, or has no limit."""
        if self.limit is None:
            return True
        return self.value >= self.limit if self.is_floor else self.value <= self.limit


def _is_float32(config: Config) -> bool:
    return device.dtype(config.model.dtype) == torch.float32


def _limit(config: Config, float32: float, bfloat16: float) -> float:
    return float32 if _is_float32(config) else bfloat16


def _policy(config: Config, world: World) -> Policy:
    with sharing(world), contextlib.redirect_stderr(io.StringIO()):  # notes on unused keys
        return Policy(config)


def _mean_gap(ours: list[torch.Tensor], theirs: list[torch.Tensor]) -> float:
    """Return the mean absolute gap of two sets of log-probs, which are 0 at untrained tokens."""
    if not ours:
        return 0.0
    left = torch.cat(ours)
    right = torch.cat(theirs)
    return ((left - right).abs().sum() / right.count_nonzero()).item()


def gradients(config: Config, world: World) -> list[Measure]:
    """Compare the trainer's log-probs and gradients with those of transformers and autograd."""
    from megarl.training.inspection import whole_gradients

    sequences = random_sequences()
    own = slice(world.rank, None, world.size)
    plain_logprobs, plain = plain_results(Path(config.model.path), sequences)
    with _policy(config, world) as policy:
        logprobs = policy.logprobs(sequences[own])
        for _ in range(2):  # only from the second step on does Megatron reduce during backward
            policy.forward_backward(
                sequences[own], lambda values, fields: -fields["weight"] * values, is_last=True
            )
            norm = policy.optim_step(lr=0.0)["grad_norm"]
        ours = whole_gradients(policy.engine)
        if not plain.keys() <= ours.keys():  # this family's files stack the experts
            ours = dict(as_stored(policy.engine.spec, ours.items()))
    errors = torch.stack([(ours[name] - plain[name]).norm() for name in plain])
    sizes = torch.stack([plain[name].norm() for name in plain])
    # In bfloat16 some tokens go to another expert, so single tensors cannot be compared.
    worst = (errors / sizes).max() if _is_float32(config) else errors.norm() / sizes.norm()
    return [
        Measure("log-probs", _mean_gap(logprobs, plain_logprobs[own]), _limit(config, 1e-4, 0.05)),
        Measure("gradients", worst.item(), _limit(config, 1e-4, 0.2)),
        Measure("norm", abs(norm / sizes.norm().item() - 1), _limit(config, 1e-4, 0.05)),
    ]


def _sample(policy: Policy) -> list[Sequence]:
    groups = policy.generate(PROMPTS, n=2)
    return [s for group in groups for episode in group.episodes for s in episode.sequences]


def _engine_gap(policy: Policy, sequences: list[Sequence]) -> float:
    return _mean_gap(policy.logprobs(sequences), [torch.tensor(s.logprobs) for s in sequences])


def _update(policy: Policy, sequences: list[Sequence]) -> None:
    policy.forward_backward(sequences, lambda logprobs, _: -logprobs)
    policy.optim_step()


def _engine_limit(config: Config, policy: Policy, float32: float, bfloat16: float) -> float:
    is_bfloat16_only = policy.spec.family.engine_dtype is not None
    return bfloat16 if is_bfloat16_only else _limit(config, float32, bfloat16)


def engine(config: Config, world: World) -> list[Measure]:
    """Check that vLLM samples with the trainer's log-probs, before and after an update."""
    with _policy(config, world) as policy:
        limit = _engine_limit(config, policy, *_ENGINE_GAPS)
        least_change = 3 * limit
        if policy.spec.experts:  # in bfloat16 some tokens go to other experts than in the engine
            limit = _engine_limit(config, policy, limit, 0.1)
        first = _sample(policy)
        before = _engine_gap(policy, first)
        _update(policy, first)
        moved = max(world.all_gather(_engine_gap(policy, first)))
        after = _engine_gap(policy, _sample(policy))
    return [
        Measure("before the update", before, limit),
        Measure("after it", after, limit),
        Measure("moved by it", moved, least_change, is_floor=True),
    ]


def routing_replay(config: Config, world: World) -> list[Measure]:
    """Check that the engine's choice of experts reaches the trainer for each token and layer.

    Routes that were shifted or stale would mostly differ from the choice of the trainer's routers.
    """
    with _policy(config, world) as policy:
        limit = _engine_limit(config, policy, *_ENGINE_GAPS)
        most_disagreement = _engine_limit(config, policy, 0.01, 0.15)
        sequences = _sample(policy)
        gap = _engine_gap(policy, sequences)
        _update(policy, sequences)
        stats = policy.take_stats()
    share = {name: stats[name].mean if name in stats else 0.0 for name in _ROUTING_STATS}
    return [
        Measure("log-probs", gap, limit),
        Measure("share of tokens with routes", share["routed_tokens"], 1, is_floor=True),
        Measure("routers that disagree", share["router_disagreement"], most_disagreement),
        Measure("routed differently", share["routed_differently"], 0),
    ]


def memory(config: Config, world: World) -> list[Measure]:
    """Check that offload and sleep free memory, and that its use does not grow over cycles."""
    from megarl.training.inspection import bytes_on_device

    awake = []
    asleep = []
    kept = []
    with _policy(config, world) as policy:
        actor = policy.engine
        for _ in range(_CYCLES):
            sequences = _sample(policy)
            awake.append(device.used_bytes())
            kept.append(bytes_on_device(actor))
            _update(policy, sequences)
            device.release_cached_memory()
            asleep.append(device.used_bytes())
    growth = max(awake[-1] - awake[1], asleep[-1] - asleep[1]) / _MIB
    measures = [Measure("MiB of growth", growth, 128)]
    if config.actor.offload:
        measures.append(Measure("MiB left by offload", max(kept) / _MIB, 0))
    if config.rollout.sleep and device.sleep_frees_memory():
        half_the_cache = (config.rollout.kv_cache_gb or 0) * 512
        freed = (awake[-1] - asleep[-1]) / _MIB
        measures.append(Measure("MiB freed by sleep", freed, half_the_cache, is_floor=True))
    return measures


def _train(config: Config, world: World) -> list[Metrics]:
    """Train a whole run on made-up rows, and return the metrics of all steps in its folder."""
    rows = [{"prompt": prompt, "answer": prompt[::-1]} for prompt in PROMPTS]
    with sharing(world), contextlib.redirect_stdout(io.StringIO()):
        result = train(config, rows, reward=lambda solution_str, **_: len(solution_str))
    text = (result.output_dir / "metrics.jsonl").read_text() if world.rank == 0 else ""
    return list(map(json.loads, world.all_gather(text)[0].splitlines()))


def partial_rollout(config: Config, world: World) -> list[Measure]:
    """Check that partial rollout carries answers over, and that fresh tokens are on-policy."""
    steps = _train(config, world)
    fresh = "training/fresh_probs_diff_mean"  # missing in a step without fresh tokens
    gap = max(step[fresh] for step in steps if fresh in step)
    stale = max(step["partial/stale_token_ratio"] for step in steps)
    age = max(step["partial/max_age"] for step in steps)
    return [
        Measure("carried share", stale, 0.01, is_floor=True),
        Measure("oldest token's age", age, config.rollout.partial.max_age),
        Measure("gap on fresh tokens", gap, _limit(config, 1e-5, 1e-3)),
        *(Measure(f"seconds in {phase}", steps[-1][f"timing_s/{phase}"]) for phase in _PHASES),
    ]


def resume(whole: Config, first: Config, rest: Config, world: World) -> list[Measure]:
    """Check that a run that is saved, and resumed at another layout, ends like an unbroken one."""
    expected = _train(whole, world)[-1]
    _train(first, world)
    found = _train(rest, world)[-1]
    limit = _limit(whole, 1e-3, 0.05)
    names = {"loss": "actor/sft_loss", "gradient norm": "actor/grad_norm"}
    return [Measure(k, abs(found[v] / expected[v] - 1), limit) for k, v in names.items()]
