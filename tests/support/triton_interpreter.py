"""Importing this module makes the process run Triton kernels on the CPU, in Triton's interpreter.

Import it before anything imports triton, and so in a process of its own. The interpreter keeps
bfloat16 as 16-bit integers, and would add and compare those; here it computes in float32 and rounds
to the nearest even number, as a GPU does. `launches` counts the kernels that have run, by name.
"""

import ast
import collections
import os
import sys

if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
    raise ImportError("triton is imported already, so its own functions cannot be interpreted")
os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import triton.language as tl
from triton.runtime import autotuner, interpreter

launches = collections.Counter()

_BFLOAT16_NAN = 0x7FC0


def _replaces(owner, name):
    """Put a function in the place of `owner.name`. It gets the original as its first argument."""

    def replace(function):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: function(original, *args, **kwargs))
        return function

    return replace


# bfloat16


def _is_bfloat16(value):
    return isinstance(value, interpreter.TensorHandle) and value.dtype.scalar == tl.bfloat16


def _widened(value):
    """Return a bfloat16 tensor in float32, and anything else as it is."""
    if not _is_bfloat16(value):
        return value
    bits = value.data.astype(np.uint32) << 16
    return interpreter.TensorHandle(bits.view(np.float32), tl.float32)


def _rounded(array):
    """Return the bfloat16 tensor that is nearest to a numpy array, with ties to even."""
    bits = np.ascontiguousarray(array, np.float32).view(np.uint32)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    nearest = np.where(np.isnan(array), _BFLOAT16_NAN, nearest)
    return interpreter.TensorHandle(nearest.astype(np.uint16), tl.bfloat16)


def _in_float32(original, builder, *operands):
    result = original(builder, *map(_widened, operands))
    is_comparison = result.data.dtype == bool
    if any(map(_is_bfloat16, operands)) and not is_comparison:
        return _rounded(result.data)
    return result


for _name in ("unary_op", "binary_op", "create_fma", "create_clampf"):
    _replaces(interpreter.InterpreterBuilder, _name)(_in_float32)
interpreter.InterpreterBuilder.get_bf16 = lambda _, value: _rounded(np.array([value]))


@_replaces(interpreter.InterpreterBuilder, "cast_impl")
def _cast(original, builder, source, target_type):
    if target_type.scalar == tl.bfloat16:
        return _rounded(_widened(source).data)
    return original(builder, _widened(source), target_type)


@_replaces(interpreter.InterpreterBuilder, "create_dot")
def _dot(original, builder, left, right, *rest):
    return original(builder, _widened(left), _widened(right), *rest)


@_replaces(interpreter.ReduceOps, "sum")
@_replaces(interpreter.ScanOps, "cumsum")
def _sum(original, reduction, tensor):
    if tensor.dtype != tl.bfloat16:
        return original(reduction, tensor)
    result = original(reduction, tensor.to(tl.float32))
    if isinstance(result, list):
        return [part.to(tl.bfloat16) for part in result]
    return result.to(tl.bfloat16)


# Where the interpreter differs from the compiler


def _visit_loop(transformer, loop):
    """Make a loop's counter a tensor, as the compiler does, by assigning it to itself."""
    if ast.unparse(loop.iter).startswith(("range(", "tl.range(")):
        counter = ast.unparse(loop.target)
        loop.body[:0] = ast.parse(f"{counter} = {counter}").body
    return transformer.generic_visit(loop)


interpreter.ASTTransformer.visit_For = _visit_loop


def _late_bound(name):
    return lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs)


@_replaces(interpreter, "_patch_lang")
def _patch_language(original, function):
    """Make a module's own names for built-ins, such as `exp = tl.exp`, follow the patched ones."""
    for name, value in list(function.__globals__.items()):
        is_builtin = callable(value) and tl.core.is_builtin(value) is True
        if is_builtin and getattr(tl, value.__name__, None) is value:
            function.__globals__[name] = _late_bound(value.__name__)
    return original(function)


@_replaces(autotuner.Autotuner, "__init__")
def _tune_nothing(original, tuner, *args, **kwargs):
    original(tuner, *args, **kwargs)
    del tuner.configs[1:]  # there is nothing to time


# Launches

_patched_modules = set()


@_replaces(interpreter.GridExecutor, "__call__")
def _launch(original, executor, *args, **kwargs):
    launches[executor.fn.__name__] += 1
    _patched_modules.clear()
    grid = executor.grid
    if callable(grid):
        # Some grids write into the arguments, which the compiler ignores.
        executor.grid = lambda arguments: grid(dict(arguments))
    with np.errstate(all="ignore"):  # masked lanes hold anything
        return original(executor, *args, **kwargs)


def _call_from_kernel(function, *args, **kwargs):
    """Patch triton.language once for a module, since at each call it takes most of the time."""
    module = function.fn.__module__
    if module not in _patched_modules:
        _patched_modules.add(module)
        interpreter._patch_lang(function.fn)
    return function.rewrite()(*args, **kwargs)


interpreter.InterpretedFunction.__call__ = _call_from_kernel
