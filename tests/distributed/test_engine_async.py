"""Partial rollout on the real engine with asynchronous scheduling, while the weights change."""

from unittest import mock

import torch

from megarl.rollout.sampling import Sampling
from megarl.rollout.worker import replica_mesh
from tests.distributed.test_engine import build, weights_of
from tests.support import oracle
from tests.support.models import load_model
from tests.support.scripted import scripted_stream

VERSIONS = 4
STOP_IDS = tuple(range(10))  # a tenth of the vocabulary, for answers of many lengths
MODES = [
    ["rollout.partial.mode=stop"],
    ["rollout.partial.mode=stop", "rollout.deterministic=true"],
    ["rollout.partial.mode=budget"],
    ["rollout.partial.mode=stop", "rollout.partial.keep_kv=true"],  # last: its requests stay
]


def at_version(weights, version):
    """Only the final norm differs, so that a kept KV cache is right for every version."""
    return weights | {"model.norm.weight": weights["model.norm.weight"] * (1 + version / 2)}


def roll_out(world, folder, weights):
    engine = build(folder, asynchronous=True, tensor_parallel=world.size)
    mesh, results = replica_mesh(world, world.size), []
    drain = engine.drain
    for mode in MODES:
        keys = ["data.batch_size=2", "rollout.partial.oversample=3", "rollout.partial.max_age=3"]
        stream = scripted_stream(mesh, engine, [*keys, *mode])
        (task,) = stream.runner.tasks
        limits = vars(task.sampling) | {"stop_ids": STOP_IDS, "response_limit": 40}
        task.sampling = Sampling(**limits)  # with a seed for each request
        samples, drained = [], []

        def counting_drain(drained=drained):
            drained += (deltas := drain())
            return deltas

        with mock.patch.object(engine, "drain", counting_drain):
            for version in range(VERSIONS):
                engine.load_weights(at_version(weights, version).items())
                samples += [e.sequence for e in stream.next_batch(version).episodes.values()]
        results.append(([(s.tokens, s.logprobs, s.versions) for s in samples], len(drained)))
    engine.close()
    return results


def test_every_token_has_the_version_of_the_weights_that_sampled_it(ranks, model_folder):
    model = load_model(model_folder("llama"))
    weights = {name: tensor.clone() for name, tensor in weights_of(model).items()}
    results, _ = ranks(2).run(roll_out, model_folder("llama"), weights)
    for mode, (samples, drained) in zip(MODES, results, strict=True):
        assert any(len(set(versions)) > 2 for _, _, versions in samples), mode
        assert drained > 0 or "rollout.partial.mode=budget" in mode, mode
    for version in range(VERSIONS):
        model.model.norm.weight.data = at_version(weights, version)["model.norm.weight"]
        for tokens, logprobs, versions in (each for samples, _ in results for each in samples):
            mask = [0 if v == version else -1 for v in versions]
            expected, _ = oracle.log_probs(model, tokens, mask, 1.0)
            recorded = torch.tensor(logprobs)[torch.tensor(mask) == 0]
            torch.testing.assert_close(recorded, expected, atol=1e-4, rtol=0)
