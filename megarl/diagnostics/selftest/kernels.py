"""Compares each fused kernel, in its output and gradients, with plain torch in float32."""

import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.compat.torch_matmul import weight_gradient
from megarl.config.schema.training import KernelsConfig
from megarl.diagnostics.selftest.checks import Measure
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.training import attention, branch_keys, fused, grouped_gemm, kernels, logprobs
from megarl.training.kernels import expert_gradients, linear_attention, norm, unpermute
from megarl.training.mixers import delta_net, delta_rule, fused_delta
from megarl.training.nucleus import Truncation
from megarl.training.packing import Layout, Segment

# A tree of three levels with a branch of one token, and then a sequence by itself.
_SEGMENTS = [
    Segment(0, 0, 66),
    Segment(0, 66, 1, follows=0),
    Segment(0, 67, 9, follows=1),
    Segment(1, 67, 2, follows=1),
    Segment(2, 66, 5, follows=0),
    Segment(3, 0, 4),
]
_TOKENS = sum(segment.length for segment in _SEGMENTS)
_VOCABULARY = 2300
_EPS = 1e-6
_Function = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Kernel:
    """Says how the selftest runs one kernel.

    Attributes:
        key: its switch under `actor.kernels`.
        compute: takes a tensor of each shape, drawn from a normal distribution.
        plain: the same in plain torch. None stands for `compute` with all switches off.
        limit: on the relative error in bfloat16, where one rounding makes 0.002.
    """

    key: str
    shapes: list[tuple[int, ...]]
    compute: _Function
    plain: _Function | None = None
    limit: float = 0.01
    is_installed: Callable[[], object] = lambda: True


def _layout() -> Layout:
    return Layout(_SEGMENTS, device.current())


def _swiglu(both: Tensor, scale: Tensor) -> list[Tensor]:
    scale = scale.float()
    clamped = grouped_gemm.activate("clamped_swiglu", 4 * both, scale)
    return [fused.swiglu(both), fused.swiglu(both, scale), clamped]


class _OneRank:
    def size(self) -> int:
        return 1


def _log_probs(hidden: Tensor, weight: Tensor) -> list[Tensor]:
    targets = torch.arange(len(hidden), device=hidden.device) * 97 % _VOCABULARY
    vocabulary = logprobs.Vocabulary(0, _VOCABULARY, _OneRank())  # type: ignore[arg-type]
    truncated = replace(vocabulary, truncation=Truncation(top_k=50))
    # Few digits make the products exact, so that bfloat16 and float32 truncate alike.
    hidden = _rounded(hidden) / 8
    weight = _rounded(weight)
    outputs: list[Tensor] = []
    capped = replace(vocabulary, cap=4.0)
    for softmax, kept_chunks in ((vocabulary, 0), (truncated, 1), (capped, 1)):
        outputs += logprobs.log_probs_and_entropy(
            hidden, weight, targets, softmax, 0.5, chunk_columns=1216, kept_chunks=kept_chunks
        )
    return outputs


def _rounded(values: Tensor) -> Tensor:
    """Round to whole numbers, and pass the gradient straight through."""
    return values.detach().round() + (values - values.detach())


def _rope(heads: Tensor) -> list[Tensor]:
    angles = torch.arange(len(heads) * 128.0, device=heads.device).view(-1, 1, 128)
    cos = angles.cos().to(heads.dtype)
    sin = angles.sin().to(heads.dtype)
    in_part = attention.rotate(heads[..., 16:], cos[..., :48], sin[..., :48])
    return [attention.rotate(heads, cos, sin), in_part]


def _norm(hidden: Tensor, weight: Tensor) -> list[Tensor]:
    return [norm.zero_centered_norm(hidden, weight, _EPS)]


def _plain_norm(hidden: Tensor, weight: Tensor) -> list[Tensor]:
    return [F.rms_norm(hidden, weight.shape, 1 + weight, _EPS)]


def _histories(key: Tensor) -> list[Tensor]:
    with branch_keys.with_histories(_layout(), key) as copies:
        return copies


def _accumulation(grad_output: Tensor, inputs: Tensor) -> list[Tensor]:
    total = inputs.new_ones(grad_output.shape[1], inputs.shape[1], dtype=torch.float32)
    weight_gradient(grad_output.detach(), inputs.detach(), total, adds=True)
    return [total]


def _delta_net(is_fused: bool, *tensors: Tensor) -> list[Tensor]:
    inputs, convolution, step, strength, gate, weight = tensors
    layout = _layout()
    convolve = fused_delta.convolve if is_fused else delta_net.convolved
    qkv = convolve(inputs, convolution, layout)
    query, key, value = qkv.unflatten(1, (4, -1)).split([1, 1, 2], dim=1)
    scan = fused_delta.scan if is_fused else delta_rule.scan
    output = scan(layout, query, key, value, -0.1 * F.softplus(step.float()), strength.sigmoid())
    if is_fused:
        return [linear_attention.gated_norm(output, gate, weight, _EPS)]
    return [F.rms_norm(output, weight.shape, weight, _EPS) * F.silu(gate)]


def _attention(attend: Callable[..., Tensor], *tensors: Tensor) -> list[Tensor]:
    """Attend at the families' head sizes, and at the smallest with a window and sinks."""
    *qkv, sinks = tensors
    layout = _layout()
    outputs = [attend(*(t[..., :dim] for t in qkv), layout) for dim in (128, 192, 256)]
    return [*outputs, attend(*(t[..., :64] for t in qkv), layout, window=16, sinks=sinks)]


def _unpermute(is_fused: bool, rows: Tensor) -> list[Tensor]:
    places = (torch.arange(len(rows), device=rows.device) * 7 % len(rows)).view(-1, 3)
    rows = rows.detach()
    return [unpermute.sum_rows(rows, places) if is_fused else rows[places].sum(dim=1)]


def _expert_gradients(is_fused: bool, totals: Tensor, gradients: Tensor) -> list[Tensor]:
    counts = torch.arange(len(totals), device=totals.device)  # the first expert is idle
    totals = totals.detach().float()
    if is_fused:
        expert_gradients.add_gradients(totals, gradients.detach(), counts)
    else:
        totals[1:] += gradients.detach()[1:]
    return [totals]


KERNELS = [
    Kernel("swiglu", [(7, 2 * 1100), (7,)], _swiglu),
    Kernel("log_probs", [(9, 64), (_VOCABULARY + 4, 64)], _log_probs),
    Kernel("rope", [(23, 3, 128)], _rope),
    Kernel("norm", [(23, 1100), (1100,)], _norm, _plain_norm),
    Kernel("branch_sum", [(_TOKENS, 3, 48)], _histories),
    Kernel("accumulation", [(_TOKENS, 96), (_TOKENS, 64)], _accumulation, limit=1e-4),
    Kernel(
        "delta_net",
        [(_TOKENS, 512), (512, 4), (_TOKENS, 2), (_TOKENS, 2), (_TOKENS, 2, 128), (128,)],
        partial(_delta_net, True),
        partial(_delta_net, False),
        limit=0.03,
        is_installed=lambda: importlib.util.find_spec("fla"),
    ),
    Kernel(
        "hopper_attention",
        [(_TOKENS, 4, 256), (_TOKENS, 2, 256), (_TOKENS, 2, 256), (4,)],
        partial(_attention, attention.attend_at_once),
        partial(_attention, attention.attend_by_block),
        limit=0.02,
        is_installed=device.hopper_attention,
    ),
    Kernel("unpermute", [(15, 1100)], partial(_unpermute, True), partial(_unpermute, False)),
    Kernel(
        "expert_gradients",
        [(3, 40, 64)] * 2,
        partial(_expert_gradients, True),
        partial(_expert_gradients, False),
        limit=1e-6,
    ),
]


def results(function: _Function, shapes: list[tuple[int, ...]], dtype: torch.dtype) -> list[Tensor]:
    """Return a function's outputs and then its inputs' gradients, on the same numbers each time."""
    generator = torch.Generator().manual_seed(0)

    def drawn(shape: Sequence[int]) -> Tensor:
        return torch.randn(shape, generator=generator).bfloat16().to(device.current())

    inputs = [drawn(shape).to(dtype).requires_grad_() for shape in shapes]
    with torch.enable_grad():
        outputs = list(function(*inputs))
    if not outputs[0].requires_grad:
        return outputs
    upstream = [drawn(output.shape).to(output.dtype) for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, inputs, upstream)]


def compare(
    kernel: Kernel, switches: KernelsConfig, _: World, dtype: torch.dtype = torch.bfloat16
) -> list[Measure]:
    """Measure a kernel's largest relative error, among its outputs and its gradients."""
    kernels.select(KernelsConfig(**{switch.name: False for switch in fields(switches)}))
    expected = results(kernel.plain or kernel.compute, kernel.shapes, torch.float32)
    kernels.select(switches)
    found = results(kernel.compute, kernel.shapes, dtype)
    pairs = zip(found, expected, strict=True)
    errors = torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in pairs])
    return [Measure("error", errors.max().item(), kernel.limit)]
