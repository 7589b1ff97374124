"""Joins the job that torchrun started, and exchanges objects among its ranks."""

import itertools
import os
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from megarl.compat import torch_gloo
from megarl.distributed import device, installation, network
from megarl.utils.errors import UserError, printable

T = TypeVar("T")

_OPEN_FILES = 65536
_world_numbers = itertools.count()


class World:
    """A world is all ranks of the job: torchrun's, the caller's process group, or one process.

    Its collectives carry Python objects over gloo, so they never wait for a GPU.
    """

    def __init__(self, timeout_s: float) -> None:
        self.timeout = timedelta(seconds=timeout_s)
        # The watchdog reads these two.
        self.phase = "start-up"
        self.last_progress = 0.0
        self.on_progress: Callable[[], None] | None = None  # the profiler's, in a profiled step
        self.dispatch_s = 0.0  # spent on sending samples between ranks
        self.launched_at: float | None = None  # of the process, if it runs one of our commands
        self.has_launcher = "TORCHELASTIC_RUN_ID" in os.environ
        _raise_open_file_limit()
        store, self.rank, self.size = self._rendezvous()
        # vLLM reads these too.
        os.environ.update(RANK=str(self.rank), WORLD_SIZE=str(self.size))
        if "LOCAL_RANK" not in os.environ:
            os.environ["LOCAL_RANK"] = str(_local_rank_without_torchrun(self.rank))
        # The store may still hold the keys of an attempt that failed, or of an earlier `World`.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"megarl/{attempt}/{next(_world_numbers)}", store)

    def _rendezvous(self) -> tuple[dist.Store, int, int]:
        """Join the job, and return its key-value store, this process's rank and the job's size."""
        store: dist.Store | None
        if dist.is_initialized():
            default: Any = dist.group.WORLD
            return default.get_group_store(), dist.get_rank(), dist.get_world_size()
        is_alone = os.environ.get("WORLD_SIZE") == "1" and "MASTER_ADDR" not in os.environ
        if "RANK" in os.environ and not is_alone:
            has_agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            if has_agent_store and network.may_span_hosts(int(os.environ["WORLD_SIZE"])):
                network.route_to_master()  # fails at once, where torch would retry until timeout
            try:
                store = None if has_agent_store else network.loopback_store(self.timeout)
                if store:
                    return store, 0, int(os.environ["WORLD_SIZE"])
                store, rank, size = next(dist.rendezvous("env://", timeout=self.timeout))
                return store, rank, size
            except (ValueError, KeyError, OSError, dist.DistError) as error:
                raise UserError(f"RANK is set, but the job cannot be joined: {error}") from None
        if os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
            raise UserError(
                "srun started several tasks without torchrun, and each would train alone. "
                "Use launch/slurm/train.sbatch."
            )
        return dist.HashStore(), 0, 1

    def connect(self, computes: bool = True, generates: bool = True) -> None:
        """Bind this rank to its device, and create the default process group unless there is one.

        It first refuses an installation that does not fit the node. `generates=False` accepts a
        vLLM for the other device, and `computes=False`, for planning a job, accepts anything.
        """
        if computes:
            installation.check_gpus_are_usable()
            installation.check_c_compiler()
        if computes and generates:
            installation.check_vllm_build()
        backend = self._claim_device()
        device.prepare_libraries()
        if network.may_span_hosts(self.size):
            network.choose_interface(self.store, self.rank, self.size)
        elif self.size == 1 or os.environ.get("LOCAL_WORLD_SIZE") == str(self.size):
            network.listen_on_loopback()
        torch_gloo.share_polling_thread()
        if not dist.is_initialized():
            dist.init_process_group(
                backend,
                store=self.store,
                rank=self.rank,
                world_size=self.size,
                timeout=self.timeout,
            )
        elif f"{device.current().type}:{backend}" not in dist.get_backend_config():
            raise UserError(
                f"torch.distributed is initialised with {dist.get_backend_config()}, but megarl "
                f"needs {backend} here. Pass that to init_process_group, or leave the call out."
            )
        self.group = self.new_group(range(self.size))

    def _claim_device(self) -> str:
        local_rank = int(os.environ["LOCAL_RANK"])
        gpus = device.count()
        if gpus is not None and local_rank >= gpus:
            raise UserError(f"this node has {gpus} GPUs. Lower torchrun's --nproc_per_node.")
        try:
            return device.claim(local_rank)
        except RuntimeError as error:
            # Once vLLM is imported, torch counts GPUs without starting CUDA, and fails only here.
            if "driver" not in str(error):
                raise
            raise installation.unusable_gpus() from None

    def connect_to_store(self) -> Any:
        """Open another connection to the job's key-value store, for use by a background thread.

        The main thread may be blocked on the first connection.
        """
        return self.store.clone()  # type: ignore[attr-defined]

    def new_group(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        """Create a gloo process group of the given ranks. Every rank must call, member or not."""
        group: dist.ProcessGroup = dist.new_group(list(ranks), self.timeout, backend="gloo")
        return group

    def all_gather(self, value: T) -> list[T]:
        """Return every rank's value, in rank order, on all ranks."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def gather(self, value: T) -> list[T]:
        """Return every rank's value on rank 0, and an empty list on the other ranks."""
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self.group)
        return values or []

    def barrier(self) -> None:
        """Wait until every rank of the job has reached this call."""
        dist.barrier(group=self.group)

    @contextmanager
    def dispatching(self) -> Iterator[None]:
        """This context manager times its block as part of sending samples between ranks."""
        start = time.perf_counter()
        yield
        self.dispatch_s += time.perf_counter() - start

    def say(self, text: str) -> None:
        """Print a message for the user, on rank 0 only."""
        if self.rank == 0:
            print(printable(text), flush=True)

    def note_progress(self) -> None:
        """Send the watchdog a heartbeat. After the first, a gap of `timeout` ends the job."""
        self.last_progress = time.monotonic()
        if self.on_progress:
            self.on_progress()


def _raise_open_file_limit() -> None:
    """Raise the limit on open files, since each gloo group keeps a socket for each peer.

    A large job would pass the usual limit of 1,024.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _local_rank_without_torchrun(rank: int) -> int:
    """Work out this process's index on its node, when no launcher has set LOCAL_RANK.

    A caller who has made a process group has also chosen each rank's GPU.
    """
    if dist.is_initialized() and device.is_gpu():
        return device.current().index
    return rank % (device.count() or rank + 1)
