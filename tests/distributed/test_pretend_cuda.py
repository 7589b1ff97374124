"""The GPU branch of every layout and role, under a device that refuses what CUDA would refuse.

A new feature of the trainer gets a line in `RUNS`.
"""

import math
import random
from collections import Counter
from dataclasses import fields
from unittest import mock

import numpy as np
import pytest
import torch

from megarl import engines
from megarl.config.schema.training import KernelsConfig
from megarl.distributed import device
from megarl.rollout.kv_cache import CacheSize, CacheUse
from megarl.rollout.replica import Delta
from megarl.training.packing import MicroBatch
from tests.distributed import test_nucleus
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import assert_gradients
from tests.support import oracle, pretend_cuda
from tests.support.batches import branching, random_samples
from tests.support.fallback import plain_gradients
from tests.support.models import VOCAB, load_model
from tests.support.pretend_cuda import placement
from tests.support.recorded import replay_in_place
from tests.support.runs import arguments, step_metrics, train_in_place
from tests.support.worlds import Ranks

SAMPLES = branching(random_samples())
TP, PP = "actor.tensor_parallel=2", "actor.pipeline_parallel=2"
KL, LORA = "algorithm.kl_coef=0.1", "model.lora.rank=4"
# If a group could be carried over, the clock would choose each run's batch.
KEEP = ["rollout.partial.mode=stop", "rollout.partial.keep_kv=true", "rollout.partial.max_age=0"]
CUT = ["rollout.top_k=50", "rollout.top_p=0.9"]
RUNS = {  # the model, and keys
    "DP2-critic-reference": ("qwen3", ["algorithm.name=ppo", KL, "algorithm.kl_in=reward"]),
    "TP2-LoRA": ("qwen2", [TP, LORA, KL, "actor.mini_batch_size=1", *CUT]),
    "PP2-reference": ("qwen3", [PP, KL, "rollout.partial.mode=stop", "rollout.deterministic=true"]),
    "optimizer-on-host": ("qwen3", ["algorithm.name=ppo", "actor.optimizer_offload=true", *KEEP]),
    "CP2-gspo": ("llama", ["actor.context_parallel=2", "algorithm.name=gspo"]),
    "interleaved-teacher": ("qwen3", [PP, "actor.virtual_pipeline=2", "algorithm.name=distill"]),
    "EP2": ("qwen3_moe", ["actor.expert_parallel=2", "actor.moe_balance_coef=0.01"]),
    "delta-net": ("qwen3_5_moe_text", [TP, "actor.kernels.delta_net=false"]),  # slow to interpret
    "sinks-and-windows": ("gpt_oss", ["actor.expert_parallel=2", "actor.routing_replay=true"]),
    "latent-attention": ("deepseek_v3", [TP, LORA]),
    "TP2-sft": ("llama", [TP, "algorithm.name=sft", "actor.recompute=true"]),
}
SLOW = ("delta-net", "sinks-and-windows", "latent-attention", "TP2-sft")
# Interpreted kernels take time, so these runs, which are about something else, do without them.
for _run in ("DP2-critic-reference", "PP2-reference", "optimizer-on-host", "interleaved-teacher"):
    RUNS[_run][1].extend(f"actor.kernels.{switch.name}=false" for switch in fields(KernelsConfig))


def widen_tiles(world):
    """The interpreter's time goes by programs. test_kernels.py keeps the real tiles."""
    from megarl.training.kernels import tiles

    tiles._TILE_ELEMENTS = 2**13


@pytest.fixture(scope="module")
def gpus():
    world = Ranks(2, pretend_cuda=True)
    world.run(widen_tiles)
    yield world
    world.close()


class RandomEngine:
    """vLLM cannot run on the pretend device. This takes the weights as it would, and guesses."""

    def __init__(self, job):
        self.spec = job.spec
        self.names = job.spec.tensor_shapes().keys()
        self.busy = False
        self.is_asleep = False
        self.cache_size = CacheSize()
        self.cache_use = CacheUse()
        self._ready = []

    def load_weights(self, tensors):
        loaded = {
            name: tensor.sum() for name, tensor in tensors if tensor.is_cuda == device.is_gpu()
        }
        assert loaded.keys() == self.names and not self.is_asleep

    def add(self, request):
        rng = random.Random(request.seed)
        tokens = [*rng.choices(range(3, VOCAB), k=rng.randrange(8)), request.stop_ids[0]]
        shape = len(request.tokens), len(self.spec.expert_layers), self.spec.experts_per_token
        routes = np.broadcast_to(np.arange(shape[2]), shape) if self.spec.experts else None
        self._ready.append(
            Delta(request.id, tokens, [-math.log(VOCAB)] * len(tokens), "stop", 0, routes)
        )
        self.busy = True

    def step(self):
        deltas = self._ready
        self._ready = []
        self.busy = False
        return deltas

    def sleep(self):
        self.is_asleep = True

    def wake(self, part):
        self.is_asleep = False

    drain = step
    abort = clear_cache = close = keep_free = routes = lambda *_: None


def train_on_guesses(world, overrides):
    with (
        mock.patch.object(engines, "start_engine", lambda job, *_, **__: RandomEngine(job)),
        mock.patch.object(device, "matmul_rate", lambda *_: 1e15),
    ):
        train_in_place(world, overrides)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        pytest.param(*RUNS[run], id=run, marks=pytest.mark.slow if run in SLOW else ())
        for run in RUNS
    ],
)
def test_a_resumed_run_has_the_gradients_of_an_unbroken_one_on_the_cpu(
    gpus, ranks, model_folder, tmp_path, name, keys, record_property
):
    """Update, validation, sleep and offload, the weight stream, save, load and export.

    The CPU's branch, in float32, is what the other tests compare with autograd.
    """
    keys = [*keys, f"data.val_files={tmp_path / 'train.jsonl'}", "trainer.eval_at_start=false"]
    if "algorithm.name=distill" in keys:
        keys.append(f"algorithm.teacher={model_folder('llama')}")
    settings = arguments(model_folder(name), tmp_path, *keys, "rollout.n=2")
    for steps in (1, 2):
        gpus.run(train_on_guesses, [*settings, f"trainer.steps={steps}"])
    run = tmp_path / "run"
    assert not (run / "earlier").exists() and (run / "hf" / "config.json").exists()

    on_cpu = tmp_path / "on_cpu"
    ranks(2).run(train_on_guesses, [*settings, "trainer.steps=2", f"trainer.output_dir={on_cpu}"])
    found = [line["actor/grad_norm"] for line in step_metrics(run)]
    expected = [line["actor/grad_norm"] for line in step_metrics(on_cpu)]
    record_property("norms", (found, expected))
    assert min(expected) > 0 and found == pytest.approx(expected, rel=0.05)

    if "rollout.deterministic=true" in keys:  # one run is enough: a GPU's step, on it and on a CPU
        for world in (gpus, ranks(2)):
            replayed = world.run(replay_in_place, run, 2, "--json")[0]
            assert replayed["grad_norm"] == pytest.approx(found[1], rel=0.05)
            assert sum(g["share"] for g in replayed["groups"]) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("layout", "keys"), [((2, 1), []), ((1, 2), []), ((1, 1), ["actor.context_parallel=2"])]
)
def test_gradients_through_flash_attention(gpus, model_folder, layout, keys, record_property):
    folder = model_folder("qwen3")
    model = load_model(folder)
    expected = oracle.gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    results = gpus.run(
        cases.gradients_with_shortcuts, folder, layout, SAMPLES, keys, torch.bfloat16
    )
    assert_gradients(results, expected, record_property, tolerance=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["phi", "gemma2"])
def test_transformers_own_layers(gpus, model_folder, name):
    """Without recomputation, since torch's hooks for that see through the pretend device."""
    model = load_model(model_folder(name))
    expected = plain_gradients(model, oracle.grpo_loss(model, SAMPLES, 1.0))
    arguments = (model_folder(name), (1, 1), SAMPLES, ["actor.recompute=false"], torch.bfloat16)
    for gradients, *_ in gpus.run(cases.gradients_with_shortcuts, *arguments):
        found = torch.cat([gradients[key].flatten() for key in expected])
        wanted = torch.cat([gradient.flatten() for gradient in expected.values()])
        assert (found - wanted).norm() < 0.1 * wanted.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_fused_log_probs_under_truncation_on_two_shards(gpus, dtype):
    test_nucleus.check_truncation(gpus, dtype)


def test_the_fused_log_probs_of_merged_tokens_on_two_shards(gpus):
    test_nucleus.check_merging(gpus)


def write_zeros(_executor, *arguments, **_):
    """Stand in for an interpreted kernel. Its operator's new results have no place yet."""
    for tensor in placement.tensors_in(arguments):
        if not placement.is_on_device(tensor):
            tensor.zero_()


@mock.patch("triton.runtime.interpreter.GridExecutor.__call__", write_zeros)
def waits_for_each_micro_batch(world, folder, layout, overrides):
    engine, _ = cases.build(world, folder, layout, overrides, torch.bfloat16)
    counts = []
    for budget in (8192, 8192, 30):  # the first step makes the optimizer
        engine.config.max_tokens_per_microbatch = budget
        batch = cases.batch_of(world, engine, SAMPLES)
        pretend_cuda.waits.clear()
        with mock.patch.object(engine.chunks[0], "inputs", wraps=engine.chunks[0].inputs) as inputs:
            cases.take_step(engine, batch, lr=1e-3)
        counts.append((inputs.call_count, Counter(pretend_cuda.waits)))
    _, (few, fixed), (many, more) = counts
    return {place: count / (many - few) for place, count in (more - fixed).items()}, dict(fixed)


@pytest.mark.parametrize(
    ("layout", "keys"), [((1, 1), []), ((2, 1), [LORA]), ((1, 1), ["actor.context_parallel=2"])]
)
def test_the_host_seldom_waits(gpus, model_folder, layout, keys, record_property):
    keys = [*keys, "algorithm.correction=sequence", "algorithm.entropy_coef=0.1"]
    for each, fixed in gpus.run(waits_for_each_micro_batch, model_folder("qwen3"), layout, keys):
        record_property("waits", (each, fixed))
        assert not each
        assert 0 < sum(fixed.values()) <= 10, fixed  # for a whole step, and not for each weight


def test_experts_add_no_waits_without_expert_parallel(gpus, model_folder):
    """With it, the all-to-all needs its sizes on the host in every layer."""
    keys = ["actor.expert_parallel=1", "actor.moe_balance_coef=0.01"]
    for each, _ in gpus.run(waits_for_each_micro_batch, model_folder("qwen3_moe"), (1, 1), keys):
        assert sum(each.values()) <= 3, each


def test_expert_parallel_waits_once_in_each_layer(gpus, model_folder, record_property):
    keys = ["actor.expert_parallel=2"]
    for each, _ in gpus.run(waits_for_each_micro_batch, model_folder("qwen3_moe"), (1, 1), keys):
        record_property("waits", each)
        in_dispatch = sum(count for place, count in each.items() if "dispatch.py" in place)
        assert in_dispatch == 4 and sum(each.values()) <= 4 + 3, each  # the model has four layers


def refusal_of(world, folder, fault):
    from megarl.training.kernels.swiglu import _SwiGlu

    engine, _ = cases.build(world, folder, (1, 1), dtype=torch.bfloat16)
    owner, name, wrong = {
        "ids on the host": (MicroBatch, "input_ids", lambda result: result.cpu()),
        "numpy": (MicroBatch, "input_ids", lambda result: result.numpy()),
        "NCCL": (MicroBatch, "input_ids", lambda _: torch.distributed.all_reduce(torch.ones(1))),
        "backward": (_SwiGlu, "backward", lambda result: result[0] + torch.zeros(1)),
        "offloaded": (engine, "_micro_batches", lambda result: engine.offload(True) or result),
    }[fault]
    right, batch = getattr(owner, name), cases.batch_of(world, engine, SAMPLES)
    with (
        mock.patch.object(owner, name, lambda *arguments: wrong(right(*arguments))),
        pytest.raises(pretend_cuda.Refused) as error,
    ):
        cases.take_step(engine, batch, lr=0.0)
    return str(error.value)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("ids on the host", "mixes tensors"),
        ("numpy", "numpy()"),
        ("NCCL", "over NCCL"),
        ("backward", "mixes tensors"),
        ("offloaded", "was freed"),
    ],
)
def test_a_planted_fault_is_refused(gpus, model_folder, fault, cause):
    assert all(cause in message for message in gpus.run(refusal_of, model_folder("qwen3"), fault))
