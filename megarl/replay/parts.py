"""Splits the gradient of a step's updates into the parts of its groups and of its tasks.

An update's gradient g is the sum of its parts g_i. A part's share is g_i . g / |g|^2, so the shares
add up to 1, and one that pulls against the others is negative.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megarl.record.updates import RecordedSequence
from megarl.replay.passes import Computed, Pass, Update, backpropagate
from megarl.trainable import Trainable

Key = tuple[Any, ...]
KeyOf = Callable[[RecordedSequence], Key]


def group_key(sequence: RecordedSequence) -> Key:
    return sequence.task, sequence.row, sequence.group


def task_key(sequence: RecordedSequence) -> Key:
    return (sequence.task,)


@dataclass
class Part:
    """Holds what one group or task gave to each update that had a gradient from it."""

    norms: list[float] = field(default_factory=list)
    along_gradient: float = 0.0  # the sum of g_i . g / |g| over those updates

    @property
    def grad_norm(self) -> float:
        return statistics.fmean(self.norms) if self.norms else 0.0


class GradientParts:
    """Measures the parts of one update after another. All ranks call each method together.

    Attributes:
        norms: of each update's whole gradient.
        logprob_gap: the largest difference so far between a log-prob and the recorded one.
    """

    def __init__(self, trainer: Trainable, sequences: list[RecordedSequence]) -> None:
        self._trainer = trainer
        self._optimizer = trainer.engine.optimizer
        self.norms: list[float] = []
        self.logprob_gap = 0.0
        self.groups = defaultdict(Part, {key: Part() for key in self._keys(sequences, group_key)})
        self.tasks = defaultdict(Part, {key: Part() for key in self._keys(sequences, task_key)})

    def add(self, update: Update) -> None:
        """Measure an update at the trainer's present weights, which stay as they are."""
        trainer = self._trainer
        trainer.take_stats()
        backpropagate(trainer, update.passes)
        gap = trainer.take_stats().get("logprob_gap")
        self.logprob_gap = max(self.logprob_gap, gap.max if gap else 0.0)
        norm = self._optimizer.reduce_gradients()
        self.norms.append(norm)
        whole = [shard.to("cpu", copy=True) for shard in self._optimizer.gradient_shards()]

        with trainer.engine.without_router_losses():  # those belong to no one sequence
            for parts, key_of in ((self.groups, group_key), (self.tasks, task_key)):
                for key, passes in self._split(update.passes, key_of).items():
                    backpropagate(trainer, passes)
                    own_norm = self._optimizer.reduce_gradients()
                    for shard, other in zip(self._optimizer.gradient_shards(), whole, strict=True):
                        shard.add_(other.to(shard.device))
                    # Megatron knows which shards are copies, so the dot product comes from norms.
                    product = (self._optimizer.gradient_norm() ** 2 - norm**2 - own_norm**2) / 2
                    parts[key].norms.append(own_norm)
                    parts[key].along_gradient += product / norm if norm else 0.0

    def table(self, parts: dict[Key, Part], names: tuple[str, ...]) -> list[dict[str, Any]]:
        """List `groups` or `tasks` with their norms and shares, the largest or a NaN first."""
        total = sum(self.norms) or 1.0
        rows = [
            dict(zip(names, key, strict=True))
            | {"grad_norm": part.grad_norm, "share": part.along_gradient / total}
            for key, part in parts.items()
        ]
        return sorted(rows, key=lambda row: -row["grad_norm"] if row["grad_norm"] >= 0 else -1e99)

    def _split(self, passes: list[Pass], key_of: KeyOf) -> dict[Key, list[Pass]]:
        """Return the passes of each part that has a gradient. All ranks get the same keys."""
        split = defaultdict(list)
        for each in passes:
            with_gradient = [pair for pair in each.computed if _has_gradient(pair)]
            own = defaultdict(list)
            for pair in with_gradient:
                own[key_of(pair[0])].append(pair)
            for key in self._keys([sequence for sequence, _ in with_gradient], key_of):
                split[key].append(Pass(own[key], each.truncates))
        return split

    def _keys(self, sequences: list[RecordedSequence], key_of: KeyOf) -> list[Key]:
        own = list(dict.fromkeys(map(key_of, sequences)))
        return list(dict.fromkeys(k for keys in self._trainer.world.all_gather(own) for k in keys))


def _has_gradient(computed: Computed) -> bool:
    outputs = computed[1]
    return bool(outputs.weight.any() or outputs.entropy_weight.any())
