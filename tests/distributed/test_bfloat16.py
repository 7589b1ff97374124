"""Engine and trainer in bfloat16 under top-k and top-p, against transformers in float32.

Rounding may swap two tokens at the edge of the truncation, which moves a log-prob by a few
hundredths. A truncation that is lost where logits tie moves it by about 0.7.
"""

import pytest
import torch

from megarl.rollout.replica import Request
from megarl.training.inspection import whole_gradients
from tests.distributed import trainer_cases as cases
from tests.distributed.test_engine import build
from tests.support import oracle
from tests.support.batches import sequence_of
from tests.support.models import load_model

TEMPERATURE = 0.9
TRUNCATIONS = [(20, 1.0), (20, 0.8), (0, 0.5)]


def sample(engine, top_k, top_p):
    samples = []
    for number in range(8):
        prompt = [3 + number, 40, 41]
        samples.append(
            {
                "group": 0,
                "sample": number,
                "advantage": number % 3 - 0.8,
                "tokens": list(prompt),
                "versions": [-1] * len(prompt),
                "logprobs": [0.0] * len(prompt),
            }
        )
        engine.add(
            Request(str(number), prompt, 24, TEMPERATURE, (), number, 0, top_k=top_k, top_p=top_p)
        )
    while engine.busy:
        for delta in engine.step():
            sample = samples[int(delta.id)]
            sample["tokens"] += delta.tokens
            sample["logprobs"] += delta.logprobs
            sample["versions"] += [0] * len(delta.tokens)
    return samples


def sample_and_train(world, folder):
    results = []
    engine = build(folder, dtype=torch.bfloat16)
    for top_k, top_p in TRUNCATIONS:
        keys = [f"rollout.top_k={top_k}", f"rollout.top_p={top_p}", "actor.grad_clip=0"]
        keys.append(f"rollout.temperature={TEMPERATURE}")
        trainer, _ = cases.build(world, folder, (1, 1), keys, torch.bfloat16)
        engine.load_weights(trainer.weights())
        samples = sample(engine, top_k, top_p)
        logprobs = cases.trainable(trainer).logprobs(map(sequence_of, samples))
        cases.take_step(trainer, cases.batch_of(world, trainer, samples), 0.0)
        results.append((samples, logprobs, whole_gradients(trainer)))
    engine.close()
    return results


def test_sampling_and_training_under_truncation(ranks, model_folder, record_property):
    model = load_model(model_folder("qwen3"))
    (results,) = ranks(1).run(sample_and_train, model_folder("qwen3"))
    for top, (samples, logprobs, gradients) in zip(TRUNCATIONS, results, strict=True):
        in_engine = torch.cat([oracle.sampled_values(s, "logprobs") for s in samples])
        in_trainer = torch.cat([values[3:] for values in logprobs])
        plain = torch.cat(
            [
                oracle.log_probs(model, s["tokens"], s["versions"], TEMPERATURE, top)[0]
                for s in samples
            ]
        ).detach()
        for gaps in ((in_trainer - in_engine).abs(), (in_trainer - plain).abs()):
            record_property("gaps", (top, gaps.mean().item(), gaps.max().item()))
            assert gaps.mean() < 0.03 and gaps.max() < 0.2, top

        expected = oracle.gradients(model, oracle.grpo_loss(model, samples, TEMPERATURE, top=top))
        errors = {name: gradients[name] - expected[name] for name in expected}
        record_property("gradient_error", oracle.norm(errors) / oracle.norm(expected))
        assert oracle.norm(errors) < 0.1 * oracle.norm(expected), top
        assert oracle.norm(gradients) == pytest.approx(oracle.norm(expected), rel=0.02)
