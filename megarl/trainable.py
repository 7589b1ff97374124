"""Presents a model to a training loop: sequences go in on any rank, and gradients add up."""

import functools
import math
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from megarl.config.algorithms import AGGREGATIONS
from megarl.distributed.exchange import return_to_owners
from megarl.distributed.runtime import failing_together, library_call
from megarl.distributed.sharding import SequenceOrList, shard_sequences
from megarl.formulas.aggregation import token_weight
from megarl.formulas.tokens import RETURNED, LossFunction
from megarl.models.export import export
from megarl.models.overrides import source_of
from megarl.models.storage import NamedTensors
from megarl.observability import profiling
from megarl.types import Batch, Metrics, Sequence
from megarl.utils.errors import UserError
from megarl.utils.statistics import Moments, Stats, merge, stats_of

if TYPE_CHECKING:
    from megarl.record.journal import Journal
    from megarl.training.engine import TrainEngine


class Trainable:
    """Computes log-probs and gradients of one model for sequences that any rank may hold.

    It is the trainer's side of `Policy`, and all of a critic, a reference or a teacher. Every rank
    calls every method.

    Args:
        activate: gives the device's memory to the trainer, if the rollout engine has it.
        aggregation: the default way in which the tokens' losses become one number.
        response_limit: the constant length by which `seq-mean-token-sum-norm` divides.

    Attributes:
        journal: if set, it is told of each pass and optimizer step, for the run's record.
    """

    def __init__(
        self,
        engine: "TrainEngine",
        activate: Callable[[], None],
        aggregation: str,
        response_limit: int,
    ) -> None:
        self.world = engine.mesh.world
        self.mesh = engine.mesh
        self._engine: TrainEngine | None = engine
        self._activate = activate
        self._aggregation = aggregation
        self.response_limit = response_limit
        self.journal: Journal | None = None
        self._truncates = True
        self._stats: Stats = {}

    @property
    def engine(self) -> "TrainEngine":
        """Return the Megatron model, after bringing it back to the device if it was offloaded."""
        if self._engine is None:
            raise UserError("this Policy has been closed")
        self._activate()
        return self._engine

    def shard(
        self,
        sequences: Iterable[SequenceOrList],
        skipped: Iterable[Sequence] = (),
        with_fields: bool = True,
        whole_episodes: bool = False,
    ) -> Batch:
        """Balance all ranks' sequences over the data-parallel ranks, and send them there.

        A loop that passes over the same sequences several times does this once.

        Args:
            sequences: those that this rank holds. An inner list stays in one micro-batch, in order.
            skipped: sequences that count in the loss's denominators, but are not computed.
            with_fields: whether to send the loss's inputs too.
            whole_episodes: the sequences of an episode then reach the loss as one sequence.
        """
        engine = self.engine
        return shard_sequences(
            self.mesh,
            sequences,
            vocabulary=engine.spec.vocab,
            context=engine.spec.context,
            skipped=skipped,
            with_fields=with_fields,
            whole_episodes=whole_episodes,
            route_spec=engine.route_spec,
            replays_routes=engine.config.routing_replay,
            counts_shared=engine.config.counts_shared,
            image_token=engine.spec.tower.token if engine.spec.tower else None,
        )

    @profiling.phase("forward")
    def forward(self, batch: Batch, into: str, with_adapters: bool = True) -> None:
        """Compute a batch's log-probs, or a critic's values, and store them as the field `into`.

        Args:
            with_adapters: if false, a model with LoRA computes as it did when the run began.
        """
        self.engine.forward(batch, into, with_adapters)

    @contextmanager
    def without_truncation(self) -> Iterator[None]:
        """This context manager makes log-probs ignore top-k and top-p truncation."""
        before = self._truncates
        self._truncates = False
        try:
            with self.engine.whole_softmax():
                yield
        finally:
            self._truncates = before

    @library_call()
    def logprobs(
        self, sequences: Iterable[Sequence], merged_tokens: Collection[int] = ()
    ) -> list[torch.Tensor]:
        """Return the log-probs of the trained tokens of this rank's sequences, without gradient.

        Each sequence gets a float32 tensor [length] on the CPU. Entry i is the log-prob of token i
        where `loss_mask` is set, and 0 elsewhere.

        Args:
            merged_tokens: ids that count as one token, such as all that end a turn. Each gets the
                log of their summed probability. With any, top-k and top-p do not apply.
        """
        sequences = list(sequences)
        # Each goes in a list of its own, so that an inner list is refused like any other mistake.
        batch = self.shard([[sequence] for sequence in sequences], with_fields=False)
        with self.engine.whole_softmax(merged_tokens) if merged_tokens else nullcontext():
            self.forward(batch, into="logprobs")
        computed = return_to_owners(self.mesh, batch, "logprobs")

        results = []
        for index, sequence in enumerate(sequences):
            logprobs = torch.zeros(len(sequence.tokens), dtype=torch.float32)
            if index in computed:
                is_trained = torch.as_tensor(sequence.loss_mask).bool().cpu()
                logprobs[is_trained] = computed[index]
            results.append(logprobs)
        return results

    @library_call()
    @profiling.phase("forward_backward")
    def forward_backward(
        self,
        sequences: Iterable[SequenceOrList] | Batch,
        loss_fn: LossFunction,
        aggregation: str | None = None,
        *,
        into: str | None = None,
        is_last: bool = False,
    ) -> Metrics:
        """Compute a loss over all ranks' sequences, and add its gradient to the model's.

        Args:
            sequences: those that this rank holds, any number or none. An inner list stays together
                in one micro-batch, in its order, so a loss can compare them by `fields.lengths`.
            loss_fn: gets a micro-batch's log-probs and a dict of its fields, each [trained_tokens],
                and returns one loss for each token. It may return `(losses, metrics)`, where each
                metric also has a number for each token.
            aggregation: how the losses become one number. By default `algorithm.aggregation`: the
                mean over the trained tokens of this call.
            into: the name of a field that receives the log-probs without gradient.
            is_last: promises that `optim_step` comes next, so that the gradients' reduction over
                ranks can overlap with the backward pass.

        Returns:
            The aggregated "loss", and each metric's mean over the trained tokens of all ranks.
        """
        aggregation = aggregation or self._aggregation
        if aggregation not in AGGREGATIONS:
            raise UserError(f"aggregation must be one of {', '.join(AGGREGATIONS)}")
        batch = sequences if isinstance(sequences, Batch) else self.shard(sequences)
        weight = functools.partial(token_weight, aggregation, batch, self.response_limit)
        is_first = not self.engine.optimizer.has_gradients
        if self.journal:
            loss_fn = self.journal.watching(loss_fn)
        stats = merge(self.engine.forward_backward(batch, loss_fn, weight, into, is_last))
        if self.journal:
            self.journal.add_pass(batch, loss_fn, is_first, self._truncates)

        results = {"loss": stats.get("loss", Moments()).total}
        for name in list(stats):
            if name.startswith(RETURNED):
                results[name.removeprefix(RETURNED)] = stats.pop(name).mean
        self._stats = merge([self._stats, stats])
        return results

    @library_call()
    @profiling.phase("optim_step")
    def optim_step(self, lr: float) -> Metrics:
        """Clip the gradients, take an AdamW step and clear them. "grad_norm" is before clipping."""
        has_gradients = self.engine.optimizer.has_gradients
        norm, expert_load = self.engine.optim_step(lr)
        if self.journal:
            self.journal.add_optim_step(lr, norm, has_gradients)
        outcome = stats_of(grad_norm=norm) if math.isfinite(norm) else stats_of(skipped=1)
        self._stats = merge([self._stats, expert_load, outcome])
        return {"grad_norm": norm, "lr": lr}

    def take_stats(self) -> Stats:
        """Return what losses and optimizer steps have recorded on all ranks since the last call."""
        stats = self._stats
        self._stats = {}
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
