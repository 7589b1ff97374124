"""Checks that trainer and engine compute the same model, if megarl has only transformers' word.

A family's file is tested against both. Under `model.implementation=transformers` nobody may have
tried the model before, so the run compares the two itself, on the tokens that it has just sampled.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch

from megarl.distributed import device
from megarl.models import traces
from megarl.rollout.replica import Request
from megarl.rollout.sampling import Sampling
from megarl.trainable import Trainable
from megarl.types import NOT_SAMPLED, Group, Sequence
from megarl.utils.errors import SharedUserError

if TYPE_CHECKING:
    from megarl.rollout.engine import VllmEngine
    from megarl.training.engine import TrainEngine

_OCCASIONS = ("on the first batch", "after the first weight sync")
_TOKENS = 16384  # that each rank compares, or one sequence
_TRACED_TOKENS = 2048  # no more than the engine computes in one step
_FLOAT32_ON_GPU = 1e-2  # vLLM's Triton kernels multiply with 10 bits of a float32


class _Gap(NamedTuple):
    """Holds the absolute differences between trainer and engine over one sequence's log-probs."""

    total: float
    sampled: int
    tokens: list[int]


class SelfProof:
    """Compares the engine's log-probs with the trainer's, for a policy's first two versions."""

    def __init__(self, trainer: "TrainEngine") -> None:
        self._is_needed = trainer.spec.implementation == "transformers"
        dtypes = (trainer.spec.family.engine_dtype, trainer.megatron.params_dtype)
        self._dtype = torch.bfloat16 if torch.bfloat16 in dtypes else torch.float32
        self._proven: list[int] = []

    def is_due(self, updates: int) -> bool:
        """Say whether a batch must be checked that was sampled after so many optimizer steps."""
        is_open = self._is_needed and len(self._proven) < len(_OCCASIONS)
        return is_open and updates not in self._proven

    def check(
        self,
        model: Trainable,
        groups: list[Group],
        version: int,
        updates: int,
        sampling: Sampling,
        eager_engine: Callable[[], "VllmEngine"],
    ) -> None:
        """End the run if a batch's log-probs are not the trainer's. All ranks call this together.

        Args:
            groups: those of the batch that this rank holds.
            version: what the tokens of the present weights are labelled with.
            updates: the number of optimizer steps so far.
            eager_engine: returns an engine with the trainer's weights, whose layers call hooks.
        """
        world = model.world
        own = _gaps(model, _fresh_sequences(groups, version), sampling)
        gaps = list(itertools.chain(*world.all_gather(own)))
        if not gaps:  # partial rollout has filled this batch with older episodes
            return
        occasion = _OCCASIONS[len(self._proven)]
        count = sum(gap.sampled for gap in gaps)
        mean = sum(gap.total for gap in gaps) / count
        bound = traces.TOLERANCE[self._dtype]
        if device.is_gpu():
            bound = max(bound, _FLOAT32_ON_GPU)
        if mean <= bound:
            self._proven.append(updates)
            world.say(
                f"trainer and engine agree {occasion}: {count} log-probs differ by {mean:.1e}"
            )
            return

        worst = max(gaps, key=lambda gap: gap.total / gap.sampled)
        place = world.all_gather(_first_difference(model, eager_engine, worst.tokens, bound))[0]
        precision = str(self._dtype).removeprefix("torch.")
        advice = ""
        if self._dtype != torch.float32:
            advice = " If rounding is the cause, try model.dtype=float32."
        raise SharedUserError(
            f"transformers and vLLM do not compute the same model: {occasion}, their log-probs "
            f"differ by {mean:.1e} on average, and {precision} allows {bound:g}. {place}. Training "
            f"would follow a wrong gradient, so the run ends here.{advice} See docs/fallback.md."
        )


def _gaps(model: Trainable, sequences: list[Sequence], sampling: Sampling) -> list[_Gap]:
    with _as_sampled(model.engine, sampling):
        of_trainer = model.logprobs(sequences)
    gaps = []
    for sequence, logprobs in zip(sequences, of_trainer, strict=True):
        is_sampled = torch.tensor(sequence.loss_mask).bool()
        errors = (logprobs - torch.tensor(sequence.logprobs))[is_sampled].abs()
        total = errors.nan_to_num(torch.inf).sum().item()
        gaps.append(_Gap(total, len(errors), sequence.tokens[:-1][:_TRACED_TOKENS]))
    return gaps


def _first_difference(
    model: Trainable, eager_engine: Callable[[], "VllmEngine"], tokens: list[int], bound: float
) -> str:
    """Run some tokens through trainer and engine, and say where their hidden states part."""
    sequence = Sequence([*tokens, 0], [0] * len(tokens) + [1])
    with model.engine.implementation.recording() as of_trainer:
        model.logprobs([sequence])  # every rank brings it, and is dealt one
    engine = eager_engine()
    engine.abort_all()
    engine.add(Request("proof", tokens, 1, 1.0, (), 0, cache_version=NOT_SAMPLED))
    with engine.recording() as of_engine:
        while engine.busy:
            engine.step()

    errors = {
        place: traces.relative_error(place, of_engine[place], states, len(tokens))
        for place, states in of_trainer.items()
        if place in of_engine
    }
    for place, error in errors.items():
        if error > bound:
            return f"Their hidden states first differ at {place}, by {error:.1e}"
    return (
        f"Their layers agree within {max(errors.values(), default=0):.1e} on a prompt, so they "
        "first differ in the final norm, the LM head or the engine's cache"
    )


def _fresh_sequences(groups: list[Group], version: int) -> list[Sequence]:
    """Return the longest sequences with fresh tokens, and only those tokens in their loss masks.

    A token is fresh if the present weights have sampled it, and have computed its history too.
    """
    fresh = []
    for episode in (episode for group in groups for episode in group.episodes):
        for sequence in episode.sequences:
            mask = [int(each == version) for each in sequence.versions]
            if episode.cache_version == version and any(mask):
                fresh.append(Sequence(sequence.tokens, mask, logprobs=sequence.logprobs))
    fresh.sort(key=lambda sequence: -len(sequence.tokens))  # they reach past a sliding window
    ends = itertools.accumulate(len(sequence.tokens) for sequence in fresh)
    return fresh[: max(1, sum(end <= _TOKENS for end in ends))]


@contextmanager
def _as_sampled(engine: "TrainEngine", sampling: Sampling) -> Iterator[None]:
    """This context manager gives the trainer the softmax of one call's temperature."""
    with ExitStack() as stack:
        stack.callback(setattr, engine, "temperature", engine.temperature)
        engine.temperature = sampling.temperature or 1.0
        if not sampling.temperature:
            stack.enter_context(engine.whole_softmax())
        yield
