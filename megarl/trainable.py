"""A model as a training loop sees it: sequences go in on any rank, and gradients add up."""

import functools
import math
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megarl.config.algorithms import AGGREGATIONS
from megarl.distributed.exchange import return_to_owners
from megarl.distributed.runtime import failing_together, library_call
from megarl.distributed.sharding import shard_sequences
from megarl.formulas.aggregation import token_weight
from megarl.formulas.tokens import LossFunction
from megarl.models.export import export
from megarl.models.overrides import source_of
from megarl.models.storage import NamedTensors
from megarl.types import Batch, Metrics, Sequence
from megarl.utils.errors import UserError
from megarl.utils.statistics import Moments, Stats, merge, stats_of

if TYPE_CHECKING:
    from megarl.training.engine import TrainEngine


class Trainable:
    """The trainer's side of `Policy`, and all of a critic, a reference or a teacher.

    Every rank calls every method. `activate` gives the trainer the device's memory.
    """

    def __init__(
        self,
        engine: "TrainEngine",
        activate: Callable[[], None],
        aggregation: str,
        response_limit: int,
    ) -> None:
        self._engine: TrainEngine | None = engine
        self._activate, self._aggregation, self._limit = activate, aggregation, response_limit
        self.world, self.mesh = engine.mesh.world, engine.mesh
        self._stats: Stats = {}

    @property
    def engine(self) -> "TrainEngine":
        """The Megatron model, ready to compute."""
        if self._engine is None:
            raise UserError("this Policy has been closed")
        self._activate()
        return self._engine

    def shard(
        self,
        sequences: Iterable[Sequence],
        skipped: Iterable[Sequence] = (),
        with_fields: bool = True,
        whole_episodes: bool = False,
    ) -> Batch:
        """Balance all ranks' sequences over the DP ranks, and send them there.

        A loop that passes over the same sequences several times does this once. `skipped`
        sequences count in the loss's denominators, but are not computed. `whole_episodes` keeps
        the sequences of an episode in one micro-batch.
        """
        spec = self.engine.spec
        return shard_sequences(
            self.mesh,
            sequences,
            spec.vocab,
            spec.context,
            skipped,
            with_fields,
            whole_episodes,
            self.engine.config.routing_replay,
            self.engine.config.counts_shared,
            spec.tower.token if spec.tower else None,
        )

    def forward(self, batch: Batch, into: str, with_adapters: bool = True) -> None:
        """Add the log-probs (a critic's values) to the batch's fields, for the loss to read."""
        self.engine.forward(batch, into, with_adapters)

    @library_call()
    def logprobs(self, sequences: Iterable[Sequence]) -> list[torch.Tensor]:
        """For each of this rank's sequences a float32 tensor [length] on the CPU, without gradient.

        Entry i is the log-prob of token i where `loss_mask` is set, and 0 elsewhere.
        """
        sequences = list(sequences)
        self.forward(batch := self.shard(sequences, with_fields=False), into="logprobs")
        computed, results = return_to_owners(self.mesh, batch, "logprobs"), []
        for index, sequence in enumerate(sequences):
            results.append(torch.zeros(len(sequence.tokens), dtype=torch.float32))
            if index in computed:
                results[-1][torch.as_tensor(sequence.loss_mask).bool().cpu()] = computed[index]
        return results

    @library_call()
    def forward_backward(
        self,
        sequences: Iterable[Sequence] | Batch,
        loss_fn: LossFunction,
        aggregation: str | None = None,
        *,
        into: str | None = None,
        is_last: bool = False,
    ) -> Metrics:
        """Add the gradient of a loss over all ranks' sequences, and return its value as "loss".

        Args:
            sequences: those that this rank holds, any number or none.
            loss_fn: gets a micro-batch's log-probs and a dict of its fields, each [trained_tokens],
                and returns one loss for each token.
            aggregation: how those become one number. By default `algorithm.aggregation`: the mean
                over the trained tokens of this call.
            into: the name of a field that receives the log-probs without gradient.
            is_last: promises that `optim_step` comes next, so that the gradients' reduction over
                ranks can overlap with the backward pass.
        """
        if (aggregation := aggregation or self._aggregation) not in AGGREGATIONS:
            raise UserError(f"aggregation must be one of {', '.join(AGGREGATIONS)}")
        batch = sequences if isinstance(sequences, Batch) else self.shard(sequences)
        weight = functools.partial(token_weight, aggregation, batch, self._limit)
        stats = merge(self.engine.forward_backward(batch, loss_fn, weight, into, is_last))
        self._stats = merge([self._stats, stats])
        return {"loss": stats.get("loss", Moments()).total}

    @library_call()
    def optim_step(self, lr: float) -> Metrics:
        """Clip, take an AdamW step and clear the gradients. "grad_norm" is before clipping."""
        norm, expert_load = self.engine.optim_step(lr)
        outcome = stats_of(grad_norm=norm) if math.isfinite(norm) else stats_of(skipped=1)
        self._stats = merge([self._stats, expert_load, outcome])
        return {"grad_norm": norm, "lr": lr}

    def take_stats(self) -> Stats:
        """What losses and optimizer steps have recorded since the last call, over all ranks."""
        stats, self._stats = self._stats, {}
        return stats

    def _export(
        self,
        folder: str | os.PathLike[str],
        tensors: NamedTensors,
        write: Callable[[Path, NamedTensors], None],
    ) -> None:
        target = Path(folder).expanduser().resolve()
        if target == source_of(self.engine.spec).resolve():
            raise UserError(
                f"{target} is model.path, which is still in use. Choose another folder."
            )
        with failing_together(self.world):
            export(target, tensors, write if self.world.rank == 0 else None)
