"""Joining the job that torchrun started, and talking to all of its ranks."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from megarl.compat import torch_gloo
from megarl.distributed import device
from megarl.utils.errors import UserError, printable

T = TypeVar("T")


class World:
    """All ranks of the job. Small facts travel over gloo, whatever the device."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout = timedelta(seconds=timeout_s)
        self.phase, self.last_progress = "start-up", 0.0
        self.dispatch_s = 0.0  # spent on dispatching and collecting
        self.has_launcher = "TORCHELASTIC_RUN_ID" in os.environ
        if "RANK" in os.environ:
            try:
                store, self.rank, self.size = next(dist.rendezvous("env://", timeout=self.timeout))
            except (ValueError, dist.DistError) as error:
                raise UserError(f"RANK is set, but the job cannot be joined: {error}") from None
        elif os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1":
            raise UserError(
                "srun started several tasks without torchrun, and each would train alone. "
                "Use launch/slurm/train.sbatch."
            )
        else:
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            store, self.rank, self.size = dist.HashStore(), 0, 1
        # torchrun keeps its store across restarts, with the keys of the attempt that failed.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self.store = dist.PrefixStore(f"megarl/{attempt}", store)

    def connect(self) -> None:
        local_rank, gpus = int(os.environ["LOCAL_RANK"]), device.count()
        if gpus is not None and local_rank >= gpus:
            raise UserError(f"this node has {gpus} GPUs. Lower torchrun's --nproc_per_node.")
        device.prepare_libraries()
        torch_gloo.share_polling_thread()
        dist.init_process_group(
            device.claim(local_rank),
            store=self.store,
            rank=self.rank,
            world_size=self.size,
            timeout=self.timeout,
        )
        self.group = self.new_group(range(self.size))

    def connect_to_store(self) -> Any:
        """A connection of its own, since the main thread may be waiting on the first."""
        return self.store.clone()  # type: ignore[attr-defined]

    def new_group(self, ranks: Sequence[int]) -> dist.ProcessGroup:
        """A gloo group. Every rank must call this, member or not."""
        group: dist.ProcessGroup = dist.new_group(list(ranks), self.timeout, backend="gloo")
        return group

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and nothing elsewhere."""
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self.group)
        return values or []

    def barrier(self) -> None:
        dist.barrier(group=self.group)

    @contextmanager
    def dispatching(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.dispatch_s += time.perf_counter() - start

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(printable(text), flush=True)

    def note_progress(self) -> None:
        """From the first call on, a rank that makes none for `timeout` counts as stalled."""
        self.last_progress = time.monotonic()
