"""Compares the engine and the trainer with transformers, layer by layer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import transformers

from megarl.diagnostics.doctor import Finding
from megarl.models import traces
from megarl.models.traces import Trace
from megarl.rollout.engine import VllmEngine
from megarl.rollout.sampling import Sampling
from megarl.training.engine import TrainEngine
from megarl.types import LAST_STAGE, Batch, Episode, Sequence, SequenceInfo

OUTPUT = "the log-probs"
_NEW_TOKENS = 8
_PROMPT_TOKENS = 256


def compare(
    engine: VllmEngine, actor: TrainEngine, sampling: Sampling, prompt: list[int]
) -> Iterator[Finding]:
    """Run a prompt through engine, trainer and transformers, and report where they first differ.

    All ranks call this together, and rank 0 gets the findings. The engine must run eagerly.
    """
    world = actor.mesh.world
    spec = actor.spec
    prompt = prompt[-_PROMPT_TOKENS:]
    engine.load_weights(actor.weights())
    # transformers' log-probs are over the whole vocabulary, so nothing may be truncated.
    sampling = replace(sampling, temperature=actor.temperature, top_k=0, top_p=1.0, stop_ids=())
    sequence, of_engine = _in_engine(engine, sampling, prompt)
    gathered = world.gather((sequence, _in_trainer(actor, sequence), of_engine))
    if world.rank:
        return
    dtype = actor.megatron.params_dtype
    loader: Any = transformers.AutoModelForCausalLM
    if spec.family.text_architecture:  # the model has a vision tower
        loader = transformers.AutoModelForImageTextToText
    model = loader.from_pretrained(
        spec.folder,
        config=spec.family.read_config(spec.folder),
        dtype=torch.float32,
        attn_implementation="eager",
        trust_remote_code=False,
    )
    errors: dict[str, dict[str, float]] = {"trainer": {}, "engine": {}}
    plain: dict[tuple[int, ...], Trace] = {}  # replicas may round their way to other tokens
    for sequence, *sides in gathered:
        tokens = tuple(sequence.tokens)
        if tokens not in plain:
            plain[tokens] = _in_transformers(model, torch.tensor(tokens), actor.temperature)
        for worst, trace in zip(errors.values(), sides, strict=True):
            for place, values in trace.items():
                error = _error(place, values, plain[tokens][place], len(prompt))
                worst[place] = max(worst.get(place, 0), error)
    dtypes = {"trainer": dtype, "engine": spec.family.engine_dtype or dtype}
    for side, worst in errors.items():
        in_order = {place: worst[place] for place in plain[tokens] if place in worst}
        yield _finding(side, in_order, dtypes[side])


def _in_engine(engine: VllmEngine, sampling: Sampling, prompt: list[int]) -> tuple[Sequence, Trace]:
    """Sample a few tokens in vLLM, and return the sequence and each layer's output."""
    episode = Episode.from_prompt(prompt)
    count = min(_NEW_TOKENS, sampling.remaining((0, 0), episode))
    engine.add(sampling.request((0, 0), episode, count))
    with engine.recording() as trace:
        while engine.busy:
            for delta in engine.step():
                episode.sequence.extend(delta.tokens, delta.logprobs, version=0)
    return episode.sequence, trace | {OUTPUT: torch.tensor(episode.sequence.logprobs)}


def _in_trainer(actor: TrainEngine, sequence: Sequence) -> Trace:
    """Return each layer's output for a token sequence, as the trainer computes it.

    Each data-parallel rank has a sequence of its own.
    """
    tokens = torch.tensor(sequence.tokens)
    mask = torch.tensor(sequence.loss_mask).bool()
    info = SequenceInfo(0, 0, len(tokens), int(mask.sum()))
    batch = Batch([[info]], 0, info.trained, 1, inputs={"tokens": [tokens], "loss_mask": [mask]})
    batch.walk = [info]
    if LAST_STAGE not in actor.mesh.coordinate.stages:
        del batch.inputs["loss_mask"]
    with actor.whole_softmax(), actor.implementation.recording() as trace:
        actor.forward(batch, into=OUTPUT)
    if OUTPUT in batch.fields:
        trace[OUTPUT] = torch.zeros(len(tokens)).masked_scatter(mask, batch.fields[OUTPUT][0])
    return trace


@torch.no_grad()
def _in_transformers(
    model: transformers.PreTrainedModel, tokens: torch.Tensor, temperature: float
) -> Trace:
    """Return each layer's output and the log-probs for tokens [length] in plain transformers."""
    with traces.recording_transformers(model) as trace:
        log_probs = (model(tokens[None, :-1]).logits[0] / temperature).log_softmax(-1)
    return trace | {
        OUTPUT: torch.cat([torch.zeros(1), log_probs.gather(1, tokens[1:, None])[:, 0]])
    }


def _error(place: str, ours: torch.Tensor, plain: torch.Tensor, prompt_length: int) -> float:
    """Return the mean error over tokens: absolute for log-probs, relative for hidden states."""
    if place != OUTPUT:
        return traces.relative_error(place, ours, plain, prompt_length)
    return (ours - plain)[prompt_length:].abs().mean().nan_to_num(torch.inf).item()


def _finding(side: str, errors: dict[str, float], dtype: torch.dtype) -> Finding:
    """Report the first layer whose error passes the dtype's tolerance, or that none does."""
    before = 0.0
    for place, error in errors.items():
        if error > traces.TOLERANCE[dtype]:
            return Finding(
                "FAIL",
                f"parity: the {side} first differs from transformers at {place}, by {error:.1e}; "
                f"up to there by at most {before:.1e}",
            )
        before = max(before, error)
    return Finding("ok", f"parity: the {side} is within {before:.1e} of transformers throughout")
