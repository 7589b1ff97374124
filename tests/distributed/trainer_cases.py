"""What the ranks run for the tests of the trainer."""

from collections import deque
from unittest import mock

import torch
from megatron.core import parallel_state

from megarl.algorithms.losses import PolicyLoss
from megarl.algorithms.objectives import OBJECTIVES
from megarl.config import load_config
from megarl.distributed import device
from megarl.distributed.balance import cut_updates
from megarl.models.files import WeightReader, find_model, write_model
from megarl.observability.metrics import actor_metrics
from megarl.renderers.chat import Renderer
from megarl.training.engine import TrainEngine, start_megatron
from megarl.training.weights import stream_weights
from megarl.utils.statistics import merge
from tests.support.batches import experience_of

RESPONSE_LIMIT = 32
_current = {}


def mesh_and_config(world, layout, overrides):
    tp, pp = layout
    config = load_config(
        None, [f"actor.tensor_parallel={tp}", f"actor.pipeline_parallel={pp}", *overrides]
    )

    def key():
        actor = config.actor
        sizes = actor.virtual_pipeline, actor.context_parallel, actor.expert_parallel
        return layout, sizes, parallel_state.get_data_parallel_group()

    if not parallel_state.is_initialized() or _current.get("key") != key():
        parallel_state.destroy_model_parallel()
        _current.update(mesh=start_megatron(world, config.actor, seed=0), key=key())
    return _current["mesh"], config


def build(world, folder, layout, overrides=(), dtype=torch.float32):
    mesh, config = mesh_and_config(world, layout, overrides)
    spec = find_model(str(folder)).with_adapters(config.model.lora.rank, config.model.lora.alpha)
    engine = TrainEngine(mesh, spec, config.actor, dtype, config.rollout.temperature)
    engine.make_trainable(PolicyLoss(config, RESPONSE_LIMIT, OBJECTIVES["clipped"]))
    return engine, config


def take_step(engine, update, lr):
    keep_as = None if "old_log_probs" in update.fields else "old_log_probs"
    return actor_metrics(merge(engine.update(update, lr, keep_as)), 1, lr)


def updates_of(world, engine, samples, skips=False):
    experience, advantages = experience_of(samples, world.rank, world.size)
    return cut_updates(experience, advantages, 1000, engine.mesh.dp_size, skips)


def weights_of(engine):
    return {name: tensor.to("cpu", copy=True) for name, tensor in engine.weights()}


def whole_gradients(engine):
    """The gradients that the optimizer holds, put together from all ranks' shards."""

    def gradient(parameter):
        whole = torch.zeros(parameter.numel(), device=parameter.device)
        optimizer = engine.optimizer.chained_optimizers[0 if parameter.allreduce else -1]
        if parameter in optimizer.model_param_gbuf_map:
            mine = optimizer._get_model_param_range_map(parameter)["param"]
            group, index = optimizer.model_param_group_index_map[parameter]
            whole[mine.start : mine.end] = optimizer.param_groups[group]["params"][index].grad
        torch.distributed.all_reduce(whole, group=optimizer.data_parallel_group)
        return whole.view(parameter.shape)

    with mock.patch.object(engine.megatron, "params_dtype", torch.float32):
        named = dict(stream_weights(engine.chunks, gradient))
    return {name: named[name].cpu() for name in engine.spec.tensor_shapes()}


def log_probs(world, folder, layout, samples, overrides=()):
    engine, _ = build(world, folder, layout, overrides)
    (update,) = updates_of(world, engine, samples)
    engine.infer(update, into="probe")
    if "probe" not in update.fields:
        return {}
    rows = update.shares[engine.mesh.coordinate.dp_rank]
    pairs = zip(rows, update.fields["probe"], strict=True)
    return {row.key: values[row.prompt_length :] for row, values in pairs}


def gradients(world, folder, layout, samples, overrides=(), old=None, reference=None):
    engine, config = build(world, folder, layout, ["actor.grad_clip=0", *overrides])
    (update,) = updates_of(world, engine, samples, config.skips_zero_advantage)
    for field, other in {"old_log_probs": old, "ref_log_probs": reference}.items():
        if other:
            frozen = TrainEngine(
                engine.mesh, find_model(str(other)), config.actor, torch.float32, engine.temperature
            )
            frozen.infer(update, into=field)
    metrics = take_step(engine, update, 0.0)
    return whole_gradients(engine), metrics, sorted(update.fields)


def gradients_with_shortcuts(world, folder, layout, samples, overrides=(), dtype=torch.float32):
    """Of a second update, since only from then on does Megatron reduce while backward runs."""
    options = ["actor.grad_clip=0", "actor.recompute=true", "actor.max_tokens_per_microbatch=50"]
    with mock.patch.object(device, "weights_per_bucket", lambda: 20_000):
        engine, _ = build(world, folder, layout, [*options, *overrides], dtype)
        for _ in range(2):
            engine.offload(weights=True)
            engine.reload()
            (update,) = updates_of(world, engine, samples, skips=True)
            metrics = take_step(engine, update, 0.0)
        return whole_gradients(engine), metrics, None


def _bytes_held(engine):
    (optimizer,) = engine.optimizer.chained_optimizers
    tensors = [*engine.chunks[0].parameters(), *optimizer.get_parameters()]
    tensors += [parameter.main_grad for parameter in engine.chunks[0].parameters()]
    tensors += [t for state in optimizer.optimizer.state.values() for t in state.values() if t.ndim]
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


def train_with_offload(world, folder, layout, samples, dtype):
    """The weights without and with offload between steps, and the bytes held at each stage."""
    _, plain, _, _ = train(world, folder, layout, samples, 3, 1e-3, dtype=dtype)
    engine, _ = build(world, folder, layout, dtype=dtype)
    for _ in range(3):
        held = [_bytes_held(engine)]
        for weights in (False, True):
            engine.offload(weights)
            held.append(_bytes_held(engine))
        engine.reload()
        take_step(engine, *updates_of(world, engine, samples), 1e-3)
    return plain, weights_of(engine), held


def train(world, folder, layout, samples, steps, lr, overrides=(), dtype=torch.float32):
    """The weights before and after, this rank's copy of the vocabulary, and the last metrics."""
    engine, _ = build(world, folder, layout, overrides, dtype)
    before = weights_of(engine)
    for _ in range(steps):
        (update,) = updates_of(world, engine, samples)
        metrics = take_step(engine, update, lr)
    copy = engine.chunks[0].shared_embedding_or_output_weight()
    return before, weights_of(engine), None if copy is None else copy.detach().clone(), metrics


def export(world, folder, layout, target):
    engine, _ = build(world, folder, layout)
    tensors, spec = engine.weights(), engine.spec
    if world.rank == 0:
        write_model(target, spec, Renderer(spec).tokenizer, tensors)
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
