"""What the ranks run for the tests of the trainer."""

from collections import deque
from unittest import mock

import torch

from megarl.algorithms.metrics import actor_metrics
from megarl.algorithms.policy_gradient import PolicyGradient
from megarl.config import load_config
from megarl.distributed import device
from megarl.formulas.losses import PolicyLoss
from megarl.formulas.objectives import OBJECTIVES
from megarl.models.export import write_model
from megarl.models.files import find_model
from megarl.models.reader import WeightReader
from megarl.trainable import Trainable
from megarl.training.engine import TrainEngine
from megarl.training.inspection import bytes_on_device, whole_gradients
from megarl.training.nucleus import Truncation
from megarl.training.parallel import start_megatron
from tests.support.batches import sequence_of

RESPONSE_LIMIT = 32


def mesh_and_config(world, layout, overrides):
    tp, pp = layout
    config = load_config(
        None, [f"actor.tensor_parallel={tp}", f"actor.pipeline_parallel={pp}", *overrides]
    )
    return start_megatron(world, config.actor, seed=0), config


def build(world, folder, layout, overrides=(), dtype=torch.float32):
    mesh, config = mesh_and_config(world, layout, overrides)
    spec = find_model(str(folder), implementation=config.model.implementation)
    spec = spec.with_adapters(config.model.lora.rank, config.model.lora.alpha)
    truncation = Truncation(config.rollout.top_k, config.rollout.top_p)
    engine = TrainEngine(mesh, spec, config.actor, dtype, config.rollout.temperature, 0, truncation)
    engine.algorithm = config.resolved_algorithm  # for `take_step`
    return engine, config


def trainable(engine, aggregation="token-mean"):
    return Trainable(engine, lambda: None, aggregation, RESPONSE_LIMIT)


def take_step(engine, batch, lr):
    model = trainable(engine, engine.algorithm.aggregation)
    into = None if "old_logprobs" in batch.fields else "old_logprobs"
    loss = PolicyLoss(engine.algorithm, OBJECTIVES["clipped"])
    model.forward_backward(batch, loss, into=into, is_last=True)
    model.optim_step(lr)
    return actor_metrics(model.take_stats(), 1, lr)


def batch_of(world, engine, samples, skips=False):
    """With the groups dealt over the ranks."""
    kept, skipped = [], []
    has_gradient = [s["advantage"] != 0 or not skips for s in samples]
    has_gradient[0] |= not any(has_gradient)
    for sample, is_kept in zip(samples, has_gradient, strict=True):
        if (sample["group"] + 1) % world.size == world.rank:
            fields = {"advantages": sample["advantage"], "rollout_logprobs": sample["logprobs"]}
            (kept if is_kept else skipped).append(sequence_of(sample, **fields, is_fresh=1))
    return trainable(engine).shard(kept, skipped)


def weights_of(engine):
    return {name: tensor.to("cpu", copy=True) for name, tensor in engine.weights()}


def log_probs(world, folder, layout, samples, overrides=()):
    engine, _ = build(world, folder, layout, overrides)
    own = [s for s in samples if (s["group"] + 1) % world.size == world.rank]
    sequences = list(map(sequence_of, own))
    pairs = zip(sequences, trainable(engine).logprobs(sequences), strict=True)
    return {s.episode_id: values[torch.tensor(s.loss_mask).bool()] for s, values in pairs}


def gradients(world, folder, layout, samples, overrides=(), old=None, reference=None):
    engine, config = build(world, folder, layout, ["actor.grad_clip=0", *overrides])
    batch = batch_of(world, engine, samples, PolicyGradient.skips_zero_advantage(config))
    for field, other in {"old_logprobs": old, "ref_logprobs": reference}.items():
        if other:
            frozen = TrainEngine(
                engine.mesh, find_model(str(other)), config.actor, torch.float32, engine.temperature
            )
            frozen.forward(batch, into=field)
    metrics = take_step(engine, batch, 0.0)
    return whole_gradients(engine), metrics, sorted(batch.inputs | batch.fields)


def gradients_with_shortcuts(world, folder, layout, samples, overrides=(), dtype=torch.float32):
    """Of a second update, since only from then on does Megatron reduce while backward runs."""
    options = ["actor.grad_clip=0", "actor.recompute=true", "actor.max_tokens_per_microbatch=50"]
    with mock.patch.object(device, "weights_per_bucket", lambda: 20_000):
        engine, _ = build(world, folder, layout, [*options, *overrides], dtype)
        for _ in range(2):
            engine.offload(weights=True)
            engine.reload()
            batch = batch_of(world, engine, samples, skips=True)
            metrics = take_step(engine, batch, 0.0)
        return whole_gradients(engine), metrics, None


def train_with_offload(world, folder, layout, samples, dtype):
    """The weights without and with offload between steps, and the bytes held at each stage."""
    _, plain, _, _ = train(world, folder, layout, samples, 3, 1e-3, dtype=dtype)
    engine, _ = build(world, folder, layout, dtype=dtype)
    for _ in range(3):
        held = [bytes_on_device(engine)]
        for weights in (False, True):
            engine.offload(weights)
            held.append(bytes_on_device(engine))
        engine.reload()
        take_step(engine, batch_of(world, engine, samples), 1e-3)
    return plain, weights_of(engine), held


def train(world, folder, layout, samples, steps, lr, overrides=(), dtype=torch.float32):
    """The weights before and after, this rank's copy of the vocabulary, and the last metrics."""
    engine, _ = build(world, folder, layout, overrides, dtype)
    before = weights_of(engine)
    for _ in range(steps):
        batch = batch_of(world, engine, samples)
        metrics = take_step(engine, batch, lr)
    copy = engine.chunks[0].shared_embedding_or_output_weight()
    return before, weights_of(engine), None if copy is None else copy.detach().clone(), metrics


def export(world, folder, layout, target):
    engine, _ = build(world, folder, layout)
    tensors, spec = engine.weights(), engine.spec
    if world.rank == 0:
        write_model(target, spec, (), tensors, WeightReader(spec))
    deque(tensors, maxlen=0)


def elements_read(world, folder, layout):
    """How many numbers this rank read from the files, and how many its parameters hold."""
    sizes, read = [], WeightReader.read

    def counting(reader, name, part):
        sizes.append((tensor := read(reader, name, part)).numel())
        return tensor

    WeightReader.read = counting
    try:
        engine, _ = build(world, folder, layout)
    finally:
        WeightReader.read = read
    return sum(sizes), sum(parameter.numel() for parameter in engine.chunks[0].parameters())
