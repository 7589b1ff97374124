"""These tests compare each algorithm's gradients with its definition in plain autograd."""

import contextlib
import functools
import random
from dataclasses import replace

import pytest
import torch

from megarl.build import load_job
from megarl.formulas.losses import ValueLoss
from megarl.policy import Policy
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import TOLERANCE, at
from tests.support import algorithm_oracle as plain
from tests.support import oracle, user_code
from tests.support.batches import random_samples, rollout_of
from tests.support.models import MODELS, load_model, write_model

RNG = random.Random(0)
SAMPLES = [sample | {"score": RNG.random()} for sample in random_samples()]
for interrupted in (SAMPLES[3], SAMPLES[4]):  # by an observation
    interrupted["versions"][-12:-5] = [-1] * 7
for forking, others in ((2, (1, 10)), (9, (5,))):  # with another sample's prompt, or a new one
    id = {key: SAMPLES[forking][key] for key in ("group", "sample")}
    SAMPLES[forking]["forks"] = [SAMPLES[other] | id for other in others]
MINE = user_code.__file__


def grpo(reward, group):
    return (reward - group.mean()) / (group.std() + 1e-6)


def masked(ratio):
    return ratio * (ratio >= 0.1) * (ratio <= 4)


MASK = "correction_floor=0.1 correction_cap=4 correction"
# The keys under `algorithm`, and the same in the oracle's words.
ALGORITHMS = {
    "name=dr_grpo": {
        "advantage": lambda reward, group: reward - group.mean(),
        "aggregate": lambda parts: torch.cat(parts).sum() / len(parts) / cases.RESPONSE_LIMIT,
    },
    "name=rloo kl_coef=0.1 kl_in=reward": {
        "advantage": lambda reward, group: reward - (group.sum() - reward) / (len(group) - 1),
        "kl_in_reward": 0.1,
    },
    "name=reinforce_pp gamma=0.9 kl_coef=0.1 kl_in=reward kl_estimator=k3": {
        "advantage": "return",
        "gamma": 0.9,
        "kl_in_reward": 0.1,
        "kl": "k3",
    },
    "name=ppo gamma=0.95 lam=0.8": {"advantage": "gae", "gamma": 0.95, "lam": 0.8},
    "name=gspo": {
        "loss": "gspo",
        "clip": (1 - 3e-4, 1 + 4e-4),
        "aggregate": lambda parts: torch.stack([part.mean() for part in parts]).mean(),
    },
    "name=cispo kl_coef=0.3 kl_estimator=k2": {
        "loss": "cispo",
        "clip": (0, 1.2),
        "kl_in_loss": 0.3,
        "kl": "k2",
    },
    "correction=sequence": {"weight": lambda gap: gap.sum().exp().clamp(max=2)},
    f"{MASK}=token_mask": {"weight": lambda gap: masked(gap.exp())},
    f"{MASK}=sequence_mask": {"weight": lambda gap: masked(gap.sum().exp())},
    "correction=bypass": {"bypass": True},
    "advantage=MINE:above_the_worst loss=MINE:squared": {
        "advantage": lambda reward, group: reward - group.min(),
        "loss": lambda new, old, advantage: (new - old - advantage) ** 2,
    },
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Write a policy, an old policy and a reference that all differ, so that ratios get clipped."""
    return tuple(
        write_model(tmp_path_factory.mktemp("model"), **MODELS["qwen3"], seed=seed)
        for seed in range(3)
    )


def value_head(seed):
    return torch.randn(1, 48, generator=torch.Generator().manual_seed(seed)) / 7


def algorithm_on(world, folder, layout, overrides, stack):
    """Make the built-in algorithm for a model, without an engine or data."""
    limit = f"rollout.max_response_length={cases.RESPONSE_LIMIT}"
    keys = [f"model.path={folder}", "trainer.steps=1", limit, *overrides]
    keys.append("actor.max_tokens_per_microbatch=60")  # less than a forked episode has
    _, config = cases.mesh_and_config(world, layout, keys)
    job = stack.enter_context(load_job(config, world, rows="none"))
    return job.algorithm(config, stack.enter_context(Policy.of_job(job)), [], steps=1)


def step_gradients(world, folders, layout, overrides):
    rollout = rollout_of(SAMPLES, world.rank, world.size)
    rollout.summaries = [replace(s, reward=s.score.value) for s in rollout.summaries]
    with contextlib.ExitStack() as stack:
        now, before, base = (algorithm_on(world, f, layout, overrides, stack) for f in folders)
        before.reference = base.reference
        for seed, critic in enumerate([now.critic, before.critic]):
            if critic and critic.engine.chunks[-1].post_process:
                critic.engine.chunks[-1].output_layer.weight.data.copy_(value_head(seed))

        _, (batch,) = before.prepare(rollout)
        before.policy.forward(batch, into="old_logprobs")
        losses = {now.policy: now.loss, now.critic: ValueLoss(now.config.critic.clip_value)}
        results = []
        for model in filter(None, losses):
            now.optimize(model, [batch], losses[model], lr=0.0)
            norm = model.take_stats()["grad_norm"].mean
            results.append((cases.whole_gradients(model.engine), norm))
    return results


def plain_critic(folder, seed):
    critic = load_model(folder)
    critic.lm_head.weight = torch.nn.Parameter(value_head(seed))
    return critic


@functools.cache
def plain_gradients(folders, keys):
    settings = {"advantage": grpo} | ALGORITHMS[keys]
    model, old, reference = map(load_model, folders)
    critic = plain_critic(folders[0], 0)
    old_critic = plain_critic(folders[1], 1)
    advantages, returns = plain.advantages_and_returns(
        settings, SAMPLES, old, reference, old_critic
    )
    loss = plain.policy_loss(settings, SAMPLES, advantages, model, old, reference)
    expected = [oracle.gradients(model, loss)]
    if settings["advantage"] == "gae":
        loss = plain.value_loss(SAMPLES, returns, critic, old_critic, clip=0.3)
        expected.append(oracle.gradients(critic, loss))
        expected[1]["score.weight"] = expected[1].pop("lm_head.weight")
    return expected


@pytest.mark.parametrize("keys", ALGORITHMS)
@at("one", "TP2xPP2", "PP2xDP2")
def test_gradients(run, layout, folders, keys, record_property, more=()):
    overrides = [f"algorithm.{key}".replace("MINE", MINE) for key in keys.split()]
    overrides += [*more, "rollout.temperature=0.8", "actor.grad_clip=0", "critic.clip_value=0.3"]
    overrides += [f"actor.max_tokens_per_microbatch={4096 if layout[0] == 1 else 48}"]
    found = run(step_gradients, folders, overrides)[0]
    for (gradients, norm), expected in zip(found, plain_gradients(folders, keys), strict=True):
        error = oracle.worst_relative_error(gradients, expected)
        record_property("gradient_error", error)
        assert error < TOLERANCE
        assert norm == pytest.approx(oracle.norm(expected), rel=TOLERANCE)


@pytest.mark.parametrize("name", ["name=ppo", "name=gspo"])
@at("PP2xDP2")
def test_gradients_with_context_parallel_and_interleaving(
    run, layout, folders, name, record_property
):
    keys = next(keys for keys in ALGORITHMS if keys.startswith(name))
    more = ["actor.context_parallel=2", "actor.virtual_pipeline=2"]
    test_gradients(run, layout, folders, keys, record_property, more)
