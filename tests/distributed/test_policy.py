"""`megarl.Policy` as a user's own loop calls it."""

from unittest import mock

import numpy as np
import pytest
import torch

import megarl
from megarl.distributed.runtime import sharing
from megarl.training.inspection import whole_gradients
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import TOLERANCE, at
from tests.support import oracle
from tests.support.batches import random_samples
from tests.support.models import load_model
from tests.support.runs import forget_parallel_state

SAMPLES = random_samples()
PROMPTS = ["one two", [{"role": "user", "content": "three"}], "four " * 9]


def open_policy(world, folder, layout, *overrides):
    keys = [f"model.path={folder}", "actor.grad_clip=0", "rollout.max_response_length=12"]
    forget_parallel_state()
    with sharing(world):
        return megarl.Policy(cases.mesh_and_config(world, layout, [*keys, *overrides])[1])


def targets(sample):
    return [-(position % 5) for position in range(len(sample["tokens"]))]


def sequence_of(sample):
    fields = {"weight": sample["advantage"], "target": torch.tensor(targets(sample))}
    return megarl.Sequence(sample["tokens"], [int(v >= 0) for v in sample["versions"]], fields)


def own_loss(logprobs, fields):
    return fields["weight"] * (logprobs - fields["target"]) ** 2


def plain_loss(model, samples):
    losses = []
    for sample in samples:
        logprobs, _ = oracle.log_probs(model, sample["tokens"], sample["versions"], 1.0)
        target = oracle.sampled_values(sample | {"target": targets(sample)}, "target")
        losses.append(sample["advantage"] * (logprobs - target) ** 2)
    return torch.cat(losses).mean()


def own_loop(world, folder, layout, target):
    """Rank 0 holds nothing, the last rank most; two calls add up before the step."""

    def held(samples):
        owners = [max(1, world.size - 1 - (i % 4 == 0)) for i in range(len(samples))]
        return [sequence_of(s) for s, o in zip(samples, owners, strict=True) if o == world.rank]

    with open_policy(world, folder, layout, "actor.max_tokens_per_microbatch=60") as policy:
        before = policy.generate(PROMPTS, n=2)
        losses = [
            policy.forward_backward(held(p), own_loss)["loss"] for p in (SAMPLES[:9], SAMPLES[9:])
        ]
        norm = policy.optim_step(lr=1e-2)["grad_norm"]
        gradients = whole_gradients(policy.engine)
        after = policy.generate(PROMPTS, n=2)
        policy.save_pretrained(target)
    return losses, norm, gradients, before, after


def assert_sampled_by(model, groups):
    assert sorted(group.row for group in groups) == [0, 1, 2]
    for (sequence,) in (episode.sequences for group in groups for episode in group.episodes):
        expected, _ = oracle.log_probs(model, sequence.tokens, sequence.versions, 1.0)
        assert sequence.logprobs[-len(expected) :] == pytest.approx(expected.tolist(), abs=1e-4)
        assert sequence.loss_mask == [int(version >= 0) for version in sequence.versions]


@at("TP2xDP2", "PP2")
def test_a_loss_of_ones_own_on_uneven_sequences(run, model_folder, tmp_path, record_property):
    model = load_model(folder := model_folder("qwen3"))
    parts = [plain_loss(model, part) for part in (SAMPLES[:9], SAMPLES[9:])]
    expected = oracle.gradients(model, sum(parts))
    results = run(own_loop, folder, tmp_path / "hf")
    for losses, norm, gradients, _, _ in results:
        assert losses == pytest.approx([part.item() for part in parts], rel=TOLERANCE)
        assert norm == pytest.approx(oracle.norm(expected), rel=TOLERANCE)
        record_property("gradient_error", error := oracle.worst_relative_error(gradients, expected))
        assert error < TOLERANCE
    assert_sampled_by(model, [group for result in results for group in result[3]])
    trained = load_model(tmp_path / "hf")
    assert_sampled_by(trained, [group for result in results for group in result[4]])
    assert abs(plain_loss(trained, SAMPLES) - plain_loss(model, SAMPLES)) > 0.1


def mistakes(world, folder, layout):
    """The last rank alone makes each mistake. All must hear of it, and the policy must go on."""
    good = {"tokens": [3, 4, 5], "loss_mask": [0, 1, 1], "fields": {"weight": 1, "target": 0}}
    changes = [
        {"tokens": [3, 4, 500]},
        {"loss_mask": [0, 1]},
        {"loss_mask": [1, 1, 1]},
        {"fields": {"weight": [1, 2], "target": 0}},
        {"fields": {"weight": "one", "target": 0}},
        {"fields": {"weight": 1}},
    ]
    messages = []
    with open_policy(world, folder, layout) as policy:
        for change in changes:
            sequence = megarl.Sequence(**good | (change if world.rank else {}))
            with pytest.raises(megarl.UserError) as error:
                policy.forward_backward([sequence], own_loss)
            messages.append(str(error.value))
        with pytest.raises(megarl.UserError, match="the same prompts"):
            policy.generate([f"rank {world.rank}"])
        assert policy.forward_backward([], own_loss) == {"loss": 0}
        assert policy.optim_step()["grad_norm"] == 0
        policy.forward_backward([megarl.Sequence(**good)], own_loss)
        assert policy.optim_step()["grad_norm"] > 0
    with pytest.raises(megarl.UserError, match="has been closed"):
        policy.logprobs([])
    return messages


@at("DP2")
def test_a_mistake_on_one_rank_is_named_on_all(run, model_folder):
    first, second = run(mistakes, model_folder("llama"))
    causes = ["token 500", "of one length", "first token", "shape (2,)", "numbers", "'target'"]
    assert first == second
    assert all(cause in message for cause, message in zip(causes, first, strict=True)), first


def in_a_notebook(world, folder, layout):
    """Cells fail and are run again, and an earlier policy is never closed."""
    from megarl.rollout.engine import VllmEngine

    calls = iter(range(9))

    def interrupted(logprobs, fields):
        return fields["typo" if next(calls) == 1 else "weight"] * logprobs

    keys = ["actor.offload=true", "actor.max_tokens_per_microbatch=30"]
    sequences = list(map(sequence_of, SAMPLES))
    with open_policy(world, folder, layout, *keys, "rollout.kv_cache_gb=1e-6") as policy:
        with pytest.raises(megarl.UserError, match="kv_cache_gb"):
            policy.generate(PROMPTS)
        with pytest.raises(megarl.UserError, match=r"'typo', but .*'weight'"):
            policy.forward_backward(sequences, interrupted)
        policy.forward_backward(sequences, own_loss)
        norm = policy.optim_step()["grad_norm"]

    first, second = (open_policy(world, folder, layout, *keys) for _ in range(2))
    first.generate(PROMPTS)
    with mock.patch.object(VllmEngine, "step", side_effect=EOFError), pytest.raises(EOFError):
        second.generate(PROMPTS)
    groups = [policy.generate(PROMPTS, n=1) for policy in (second, first)]
    first.close(), second.close()
    return norm, groups


@at("one")
def test_a_policy_outlives_failed_calls(run, model_folder):
    ((norm, groups),), model = (
        run(in_a_notebook, model_folder("llama")),
        load_model(model_folder("llama")),
    )
    assert norm == pytest.approx(
        oracle.norm(oracle.gradients(model, plain_loss(model, SAMPLES))), rel=TOLERANCE
    )
    for each in groups:
        assert_sampled_by(model, each)


def losses_by_aggregation(world, folder, layout):
    """One episode has two sequences. The arrays are of the types that tokenised corpora have."""
    sequences = [
        megarl.Sequence(
            np.arange(n + 1, dtype=np.uint16), np.arange(n + 1) > 0, {"v": np.float32(n)}
        )
        for n in (1, 3, 5)
    ]
    sequences[0].episode_id = sequences[1].episode_id = 0, 0
    with open_policy(world, folder, layout) as policy:
        return [
            policy.forward_backward(sequences, lambda x, fields: 0 * x + fields["v"], name)["loss"]
            for name in ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean")
        ]


@at("one")
def test_an_aggregation_counts_whole_episodes(run, model_folder):
    (losses,) = run(losses_by_aggregation, model_folder("llama"))
    assert losses == pytest.approx([35 / 9, 35 / 2, (10 / 4 + 5) / 2])
