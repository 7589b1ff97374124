"""Computes float32 matrix products on a CPU with oneDNN, where torch's own choice is slower.

torch sends them to MKL, which uses AVX-512 only on Intel's processors. The kernel follows from the
processor and the shapes, never from a timing, so that a run can be repeated bit for bit.
"""

import functools

import torch

_LEAST_WORK = 2**25  # multiplications. Below it, oneDNN's set-up takes longer than it saves


@functools.cache
def has_faster_kernel() -> bool:
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    name = torch.cpu.get_capabilities().get("cpu_name", "")
    return is_wide and torch.backends.mkldnn.is_available() and "AMD" in name


def uses_onednn(rows: torch.Tensor, matrix: torch.Tensor) -> bool:
    """Say whether oneDNN is the faster kernel for `rows` times `matrix` or its transpose."""
    return (
        rows.shape[:-1].numel() * matrix.numel() >= _LEAST_WORK
        and matrix.is_cpu
        and rows.dtype == matrix.dtype == torch.float32
        and (matrix.is_contiguous() or matrix.T.is_contiguous())
        and has_faster_kernel()
    )


def product(rows: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    """Multiply [..., inner] by [inner, columns] with the faster kernel, outside autograd."""
    if not uses_onednn(rows, matrix):
        return rows @ matrix
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], "")
    return result


def weight_gradient(
    grad_output: torch.Tensor, inputs: torch.Tensor, out: torch.Tensor, adds: bool
) -> None:
    """Write or add `grad_output.T @ inputs` to `out`. Both factors are [tokens, width].

    On a GPU `out` may be float32 where the factors are bfloat16.
    """
    if out.dtype != inputs.dtype:
        torch.addmm(out, grad_output.T, inputs, out_dtype=out.dtype, beta=int(adds), out=out)
        return
    if not uses_onednn(inputs, out):
        torch.addmm(out, grad_output.T, inputs, beta=int(adds), out=out)
        return
    factors = (each.contiguous().to_mkldnn() for each in (grad_output, inputs))
    gradient, _ = torch.ops.aten.mkldnn_linear_backward_weights(*factors, out, False)
    if adds:
        out.add_(gradient)
    else:
        out.copy_(gradient)


def product_in_float32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Multiply batches of bfloat16 matrices on a CPU, without rounding the result to bfloat16.

    torch has `out_dtype` only on GPUs. But it lets oneDNN multiply float32 matrices as bfloat16,
    which loses nothing of these factors.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    earlier = matmul.fp32_precision
    matmul.fp32_precision = "bf16"
    try:
        return torch.bmm(left.float(), right.float())
    finally:
        matmul.fp32_precision = earlier
