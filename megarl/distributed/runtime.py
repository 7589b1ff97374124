"""Prepares the process for a call of the public API, and restores it afterwards."""

import atexit
import contextlib
import os
import sys
from collections.abc import Iterator

import torch.distributed as dist

from megarl.compat import libraries, noise
from megarl.distributed.world import World
from megarl.utils.errors import SharedUserError, UserError, full_disk_error, is_full_disk

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_world: World | None = None
_has_failed = False
_rank_values: dict[str, str] = {}


def shared_world(timeout_s: float) -> World:
    """Join the job on the first call, and return the same `World` on every later one.

    The process stays in its job, since torchrun's rendezvous cannot be repeated.
    """
    global _world
    if _world is None or not dist.is_initialized():
        owns_groups = not dist.is_initialized()
        world = World(timeout_s)
        world.connect(generates=False)  # vLLM is checked if an engine starts
        _world = world
        _rank_values.update({name: os.environ[name] for name in _RANK_VARIABLES})
        if owns_groups:
            atexit.register(_leave)
    return _world


@contextlib.contextmanager
def sharing(world: World) -> Iterator[None]:
    """This context manager lets the public API reuse the ranks that a CLI command has connected."""
    global _world
    earlier = _world
    _world = world
    try:
        yield
    finally:
        _world = earlier


def _leave() -> None:
    # After an error other ranks may be in a collective, for which NCCL's teardown would wait.
    if dist.is_initialized() and not _has_failed and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


@contextlib.contextmanager
def library_call() -> Iterator[None]:
    """This context manager restores warning filters, logging and signals after an API call."""
    global _has_failed
    libraries.configure_libraries()
    # vLLM reads the rank from these. Left set, they would make a child process look for a job.
    unset = [name for name in _RANK_VARIABLES if name not in os.environ]
    if _rank_values:
        os.environ.update({name: _rank_values[name] for name in unset})
    try:
        with noise.quiet():
            yield
    except BaseException as error:
        if not isinstance(error, SharedUserError) and libraries.world_size() > 1:
            _has_failed = True
        if is_full_disk(error):
            raise full_disk_error(error) from None
        raise
    finally:
        for name in unset:
            os.environ.pop(name, None)


@contextlib.contextmanager
def failing_together(world: World) -> Iterator[None]:
    """This context manager raises on all ranks a UserError or full disk that any one rank meets.

    All ranks enter the block together, and it must contain no collective.
    """
    mistake = None
    try:
        yield
    except UserError as error:
        mistake = str(error)
    except OSError as error:
        if not is_full_disk(error):
            raise
        mistake = str(full_disk_error(error))
    mistake = next(filter(None, world.all_gather(mistake)), None)
    if mistake:
        raise SharedUserError(mistake)
