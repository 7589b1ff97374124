"""Inner lists of sequences, which a loss compares with each other, and metrics from a loss."""

import pytest
import torch
import torch.nn.functional as F

from megarl.formulas.tokens import losses_and_metrics, sequence_sums
from megarl.training.inspection import whole_gradients
from megarl.types import Sequence
from megarl.utils.errors import UserError
from tests.distributed import trainer_cases
from tests.distributed.layouts import TOLERANCE, at
from tests.support import oracle
from tests.support.batches import branching, random_samples
from tests.support.models import load_model

SAMPLES = branching(random_samples())
UNTRAINED = SAMPLES[0] | {"versions": [-1] * len(SAMPLES[0]["tokens"])}
# In both orders, across prompts, with equal members, and with a member that trains nothing.
PLACES = [(3, 2), (2, 3), (4, 10), (9, 9), (11, 1, 8), (6,), (None, 5), (7, None, 0)]
LISTS = [[UNTRAINED if place is None else SAMPLES[place] for place in each] for each in PLACES]


def first_should_win(sums):
    return -F.log_softmax(0.1 * sums, dim=0)[0] + 0.01 * sums.sum()


def listwise_loss(logprobs, fields):
    sums = torch.stack([part.sum() for part in logprobs.split(fields.lengths.tolist())])
    sizes = fields.list_sizes.tolist()
    of_lists = torch.stack([first_should_win(part) for part in sums.split(sizes)])
    tokens = torch.stack([part.sum() for part in fields.lengths.split(sizes)])
    losses = (of_lists / tokens).repeat_interleave(tokens)
    return losses, {"logprob": logprobs, "place/is_first": fields["place"] == 0}


def train_on_lists(world, folder, layout, overrides):
    engine, _ = trainer_cases.build(world, folder, layout, ["actor.grad_clip=0", *overrides])
    own = [
        [
            Sequence(s["tokens"], [int(v >= 0) for v in s["versions"]], {"place": place})
            for place, s in enumerate(samples)
        ]
        for samples in LISTS[world.rank :: world.size]
    ]
    model = trainer_cases.trainable(engine)
    results = model.forward_backward(own, listwise_loss)
    model.optim_step(0.0)
    return results, whole_gradients(engine)


@at("DP2", "TP2xPP2")
def test_a_loss_over_inner_lists_has_autograds_gradient(run, model_folder):
    folder = model_folder("qwen3")
    model = load_model(folder)
    logprobs = [
        [oracle.log_probs(model, s["tokens"], s["versions"], 1.0)[0] for s in samples]
        for samples in LISTS
    ]
    flat = torch.cat([values for each in logprobs for values in each])
    sums = [torch.stack([values.sum() for values in each]) for each in logprobs]
    loss = sum(map(first_should_win, sums)) / len(flat)
    expected = {
        "loss": loss.item(),
        "logprob": flat.mean().item(),
        "place/is_first": sum(len(each[0]) for each in logprobs) / len(flat),
    }
    gradients = oracle.gradients(model, loss)

    for budget in (16, 1000):  # smaller than most lists, and larger than all together
        overrides = [f"actor.max_tokens_per_microbatch={budget}"]
        for results, found in run(train_on_lists, folder, overrides):
            assert results == pytest.approx(expected, rel=TOLERANCE)
            assert oracle.worst_relative_error(found, gradients) < TOLERANCE


def test_sums_over_sequences_skip_those_without_tokens():
    sums = sequence_sums(torch.tensor([1.0, 2.0, 4.0]), torch.tensor([0, 2, 0, 1]))
    assert sums.tolist() == [3, 3, 4]


@pytest.mark.parametrize(
    ("metrics", "complaint"),
    [
        ({"margin": torch.zeros(1)}, r"'margin' must be a tensor of shape \(3,\), not \(1,\)"),
        ({"margin": 0.5}, "not float"),
        ({"loss": torch.zeros(3)}, "another name"),
        (torch.zeros(3), "must be a dict"),
    ],
)
def test_metrics_that_are_not_one_number_for_each_token_are_refused(metrics, complaint):
    logprobs = torch.zeros(3, requires_grad=True)
    with pytest.raises(UserError, match=complaint):
        losses_and_metrics((-logprobs, metrics), logprobs)
