"""The fused kernels: run in Triton's interpreter on the pretend device, and compiled for an H100.

test_pretend_cuda.py runs them at the parallel layouts.
"""

import importlib
import os
import pkgutil
from collections import Counter
from dataclasses import fields
from unittest import mock

import pytest
import torch

from megarl.config.schema.training import KernelsConfig
from megarl.distributed import device
from megarl.training.mixers import fused_delta
from tests.distributed import trainer_cases as cases
from tests.distributed.layouts import assert_gradients
from tests.distributed.test_architectures import gradients_by_name
from tests.support import oracle, pretend_cuda
from tests.support.batches import branching, random_samples
from tests.support.families import FAMILIES, write_family
from tests.support.models import load_model
from tests.support.worlds import Ranks
from tests.unit.test_delta_rule import scanned, worst_error

KEYS = [switch.name for switch in fields(KernelsConfig)]
OF_OTHERS = ("delta_net", "hopper_attention", "accumulation")  # no Triton kernel of megarl's
SAMPLES = branching(random_samples(((3, 9, 5), (7,)), prompts=(20, 4)))
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def gpu():
    world = Ranks(1, pretend_cuda=True)
    yield lambda *arguments: world.run(*arguments)[0]
    world.close()


def launches():
    return importlib.import_module("tests.support.triton_interpreter").launches


def own_kernels():
    """Return the names of the Triton functions in megarl's modules that a grid of programs runs."""
    from megarl.training import kernels

    names = set()
    for module in pkgutil.iter_modules(kernels.__path__, f"{kernels.__name__}."):
        for name, value in vars(importlib.import_module(module.name)).items():
            if hasattr(value, "warmup") and "program_id" in value.src:
                names.add(name)
    return names


def compared(world, key, dtype):
    from megarl.diagnostics.selftest import kernels

    launches().clear()
    chosen = [kernel for kernel in kernels.KERNELS if kernel.key == key]
    measures = [m for k in chosen for m in kernels.compare(k, KernelsConfig(), world, dtype)]
    return measures, launches().total()


@pytest.mark.parametrize(
    "key", [pytest.param(k, marks=slow) if k == "delta_net" else k for k in KEYS]
)
def test_each_kernel_agrees_with_plain_torch_in_bfloat16(gpu, key, record_property):
    measures, count = gpu(compared, key, torch.bfloat16)
    record_property("errors", [measure.value for measure in measures])
    assert measures and all(measure.holds for measure in measures), measures
    assert count or key == "accumulation"


@pytest.mark.parametrize("key", [key for key in KEYS if key not in OF_OTHERS])
def test_each_kernel_agrees_with_plain_torch_in_float32(gpu, key):
    measures, _ = gpu(compared, key, torch.float32)
    assert max(measure.value for measure in measures) < 1e-5


def selftest_with_a_fault(world, folder, given):
    from megarl.diagnostics.selftest import kernels, runner
    from megarl.diagnostics.selftest.suite import Suite
    from megarl.training.kernels import rope

    def wrong(ctx, grad):
        return grad, None, None

    two = [kernel for kernel in kernels.KERNELS if kernel.key in ("swiglu", "rope")]
    with mock.patch.object(kernels, "KERNELS", two):
        checks = [check for check in Suite(given, 1, folder).checks() if "kernel" in check.name]
    with mock.patch.object(rope._Rotate, "backward", wrong):
        return [runner.line_of(runner.run_check(check, world)) for check in checks]


def test_the_selftest_names_the_key_of_a_wrong_kernel(gpu, tmp_path):
    passed, failed = gpu(selftest_with_a_fault, tmp_path, {})
    assert passed.startswith("ok") and failed.startswith("FAIL")
    assert "actor.kernels.rope=false" in failed
    (line,) = gpu(selftest_with_a_fault, tmp_path, {"actor.kernels.rope": False})
    assert line.startswith("ok")


def fused_scan(world):
    return scanned(fused_delta.scan, device.current(), torch.bfloat16, 32)


@slow
def test_the_fused_delta_rule_against_the_recurrence(gpu):
    assert worst_error(gpu(fused_scan)) < 0.03


def kept_and_moved(world, is_real):
    """Return the bytes that a delta net's kernels save for the backward pass, and move."""
    from megarl.dry_run import linear_attention as stand_ins
    from megarl.training.kernels import linear_attention as functions

    place = device.current() if is_real else torch.device("meta")
    kept = {}
    moved = []

    def count(*arguments, **options):
        tensors = pretend_cuda.placement.tensors_in(arguments, options)
        moved.extend(tensor.nbytes for tensor in tensors)

    def keep(tensor):
        kept[id(tensor.untyped_storage())] = tensor.nbytes
        return tensor

    def new(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, device=place, requires_grad=True)

    spans = functions.Spans.of([1024], device.current())
    with (
        mock.patch.dict(vars(functions)),
        mock.patch("triton.runtime.interpreter.GridExecutor.__call__", count),
        mock.patch.object(stand_ins, "_launch", count),
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
    ):
        if not is_real:
            stand_ins.install()
        value = functions.convolve(new(1024, 512), new(512, 4), None, spans).view(-1, 4, 128)
        gates = (new(1024, 4, dtype=torch.float32), new(1024, 4))
        query, key = (new(1024, 4, 128) for _ in range(2))
        output, _ = functions.delta_rule(query, key, value, *gates, None, spans, False)
        output = functions.gated_norm(output, new(1024, 4, 128), new(128), 1e-6)
        output.backward(torch.empty_like(output))
    return sum(kept.values()), sum(moved)


@slow
def test_the_dry_runs_stand_ins_cost_what_flash_linear_attention_does(gpu):
    assert gpu(kept_and_moved, False) == pytest.approx(gpu(kept_and_moved, True), rel=0.1)


def update(world, folder, dtype, keys):
    """Return an update's gradients and metrics, its Triton launches and the host's waits."""
    launches().clear()
    engine, _ = cases.build(world, folder, (1, 1), ["actor.grad_clip=0", *keys], dtype)
    batch = cases.batch_of(world, engine, SAMPLES)
    pretend_cuda.waits.clear()
    metrics = cases.take_step(engine, batch, 0.0)
    waits = Counter(pretend_cuda.waits)
    return (cases.whole_gradients(engine), metrics, None), Counter(launches()), waits


def expected_gradients(folder, scratch):
    model = load_model(folder)
    return gradients_by_name(model, oracle.grpo_loss(model, SAMPLES, 1.0), scratch)


@pytest.mark.parametrize(
    "name", [n if n == "gemma3_text" else pytest.param(n, marks=slow) for n in FAMILIES]
)
def test_a_model_has_the_gradients_of_autograd_in_float32(
    gpu, model_folder, tmp_path, name, record_property
):
    result, counts, _ = gpu(update, model_folder(name), torch.float32, [])
    assert_gradients([result], expected_gradients(model_folder(name), tmp_path), record_property)
    assert counts["_rope"] and counts["_softmax_gradient"]


@slow
def test_a_delta_net_has_the_gradients_of_autograd_and_never_waits(
    gpu, model_folder, tmp_path, record_property
):
    folder = model_folder("qwen3_5_text")
    result, counts, waits = gpu(update, folder, torch.bfloat16, [])
    assert_gradients([result], expected_gradients(folder, tmp_path), record_property, 0.15)
    assert counts["causal_conv1d_bwd_kernel"] and counts["layer_norm_gated_bwd_kernel"]
    _, counts, without = gpu(update, folder, torch.bfloat16, ["actor.kernels.delta_net=false"])
    assert not counts["causal_conv1d_bwd_kernel"] and waits <= without


@slow
def test_heads_too_wide_for_flash_attention_in_bfloat16(gpu, tmp_path, record_property):
    """Gemma 4's also borrow keys and values. Without experts, rounding reroutes no token."""
    folder = write_family(tmp_path / "model", "gemma4_text", enable_moe_block=False)
    result, counts, waits = gpu(update, folder, torch.bfloat16, ["actor.recompute=true"])
    assert_gradients([result], expected_gradients(folder, tmp_path), record_property, 0.15)
    assert counts["_rope"] and not any("gemma" in place or "attention" in place for place in waits)


def test_the_keys_switch_all_kernels_off(gpu, model_folder, tmp_path, record_property):
    folder = model_folder("qwen3_5_text")
    keys = [f"actor.kernels.{key}=false" for key in KEYS]
    result, counts, _ = gpu(update, folder, torch.bfloat16, keys)
    assert_gradients([result], expected_gradients(folder, tmp_path), record_property, 0.15)
    assert not counts


def compiled_for_an_h100(world, cache):
    """Compile each launch of the selftest's table in place of running it, and return the names."""
    import triton
    from triton.backends.compiler import GPUTarget

    from megarl.diagnostics.selftest import kernels as selftest
    from megarl.training import kernels

    importlib.import_module("tests.support.cuda_operators")
    h100 = mock.Mock(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0
    )
    run = triton.JITFunction.run
    names = set()

    def compile_only(function, *args, warmup, **kwargs):
        assert run(function, *args, warmup=True, **kwargs).asm["cubin"]
        names.add(function.__name__)

    kernels.select(KernelsConfig())
    with (
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(cache)),
        mock.patch.object(triton.runtime.driver, "_active", h100),
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(device, "has_triton", lambda _: True),
    ):
        for kernel in selftest.KERNELS:
            for dtype in (torch.bfloat16, torch.float32) if kernel.key not in OF_OTHERS else ():
                selftest.results(kernel.compute, kernel.shapes, dtype)
    return names, own_kernels()


@slow
def test_each_kernel_compiles_for_an_h100(ranks, tmp_path):
    ((compiled, own),) = ranks(1).run(compiled_for_an_h100, tmp_path)
    assert compiled == own
