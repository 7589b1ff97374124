"""Where each tensor would be, and how Python moves it between the host and the device."""

import contextlib
import traceback
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE, HOST, PINNED = "device", "host", "pinned"
waits = Counter()  # by "what at file:line"
registered = {}  # the sizes of what cudaHostRegister has pinned, by address
_ATTRIBUTES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
_MACHINERY = (str(Path(__file__).parent), str(Path(torch.__file__).parent))


class Refused(RuntimeError):
    """CUDA or NCCL would raise here, or crash."""


def wait(what):
    frames = (pair for pair in traceback.walk_stack(None))
    frame, line = next(p for p in frames if not p[0].f_code.co_filename.startswith(_MACHINERY))
    waits[f"{what} at {Path(frame.f_code.co_filename).name}:{line}"] += 1


def place_of(tensor):
    with torch._C.DisableTorchFunction():
        storage = tensor.untyped_storage()
        if hasattr(storage, "place"):
            return storage.place
        return PINNED if registered and storage.data_ptr() in registered else HOST


def is_on_device(tensor):
    return place_of(tensor) == DEVICE


def tensors_in(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def put(result, place):
    with torch._C.DisableTorchFunction():
        for tensor in tensors_in(result):
            tensor.untyped_storage().place = place
    return result


class Ambient:
    """Where a kernel without tensor inputs puts its result. Only Python saw the `device`."""

    place = HOST

    @classmethod
    @contextlib.contextmanager
    def at(cls, place):
        outer, cls.place = cls.place, place
        try:
            yield
        finally:
            cls.place = outer


def _place_named(device):
    return DEVICE if isinstance(device, int) or "cuda" in str(device) else HOST


def _note_copy(source, target, non_blocking):
    """A copy between the two leaves the host free only if it is asked to, with pinned memory."""
    if (source == DEVICE) != (target == DEVICE) and not (
        non_blocking and PINNED in (source, target)
    ):
        wait("upload" if target == DEVICE else "download")


def _moved(tensor, target, dtype=None, non_blocking=False, **options):
    if is_on_device(tensor) == (target == DEVICE):
        return tensor.to(dtype=dtype, **options)
    _note_copy(place_of(tensor), target, non_blocking)
    return put(tensor.to(dtype=dtype, **options | {"copy": True}), target)


def _to(tensor, *args, **kwargs):
    """`Tensor.to` in all its forms."""
    target = place_of(tensor)
    for argument in (*args, kwargs.pop("device", None)):
        if isinstance(argument, Tensor):
            target, kwargs["dtype"] = place_of(argument), argument.dtype
        elif isinstance(argument, torch.dtype):
            kwargs["dtype"] = argument
        elif isinstance(argument, bool):
            kwargs["non_blocking"] = argument
        elif argument is not None:
            target = _place_named(argument)
    return _moved(tensor, target, **kwargs)


class PythonView(TorchFunctionMode):
    """Answers as CUDA would to everything that names, asks for or leaves the device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if function is Tensor.to:
            return _to(*args, **kwargs)
        if function in (Tensor.cuda, Tensor.cpu):
            return _moved(args[0], _place_named(name), non_blocking=kwargs.get("non_blocking"))
        if function is Tensor.pin_memory:
            return put(args[0].clone(), PINNED)
        uses_device = any(map(is_on_device, tensors_in(args, kwargs)))
        if uses_device:
            if (
                name == "__get__"
                and (attribute := getattr(function.__self__, "__name__", "")) in _ATTRIBUTES
            ):
                return _ATTRIBUTES[attribute]
            if function is Tensor.type and len(args) == 1 and not kwargs:
                return function(*args).replace("torch.", "torch.cuda.")
            _note_leaving(function, name, args, kwargs)
        if name == "_parse_to" or not (
            kwargs.get("device") is not None or kwargs.get("pin_memory")
        ):
            with Ambient.at(DEVICE if uses_device else HOST):
                return function(*args, **kwargs)
        return _created(function, name, args, kwargs)


def _note_leaving(function, name, args, kwargs):
    if name in ("numpy", "__array__"):
        raise Refused("numpy() of a tensor on the device")
    if function is Tensor.tolist or (function is torch.tensor and not torch.is_tensor(args[0])):
        wait(name)
    source = args[1] if function is Tensor.copy_ else args[2] if name == "__setitem__" else None
    if torch.is_tensor(source):
        _note_copy(place_of(source), place_of(args[0]), kwargs.get("non_blocking"))


def _created(function, name, args, kwargs):
    """A factory with a `device` or with `pin_memory`."""
    place = _place_named(kwargs.get("device"))
    if kwargs.pop("pin_memory", False):
        if place == DEVICE:
            raise Refused("only host memory can be pinned")
        place = PINNED
    kwargs["device"] = "cpu"
    if name in ("tensor", "as_tensor"):  # these fill host memory first
        return _moved(function(*args, **kwargs), place)
    with Ambient.at(place):
        return put(function(*args, **kwargs), place)
