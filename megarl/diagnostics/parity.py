"""Runs one prompt through the engine, the trainer and transformers, and compares each layer."""

from collections.abc import Iterator
from dataclasses import replace

import torch
import transformers

from megarl.builder import Job
from megarl.diagnostics.doctor import Finding
from megarl.models import traces
from megarl.models.traces import Trace
from megarl.rollout.engine import VllmEngine
from megarl.training.engine import TrainEngine, start_megatron
from megarl.training.model import recording
from megarl.types import Batch, EpisodeSummary, Sample, Score

OUTPUT = "the log-probs"
_NEW_TOKENS, _PROMPT_TOKENS = 8, 256
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.1}


def compare(job: Job) -> Iterator[Finding]:
    """All ranks call this together, and rank 0 gets the findings."""
    config = job.config
    # A compiled model calls no hooks.
    rollout = replace(config.rollout, cuda_graphs=False, sleep=False, calculate_log_probs=True)
    engine, _ = replace(job, config=replace(config, rollout=rollout)).start_rollout(False)
    mesh = start_megatron(job.world, config.actor, config.trainer.seed)
    actor = TrainEngine(mesh, job.spec, config.actor, job.dtype, rollout.temperature)
    engine.load_weights(actor.weights())

    sample, of_engine = _in_engine(job, engine)
    gathered = job.world.gather((sample, _in_trainer(actor, sample), of_engine))
    if job.world.rank:
        return
    model = transformers.AutoModelForCausalLM.from_pretrained(job.spec.folder, dtype=torch.float32)
    errors: dict[str, dict[str, float]] = {"trainer": {}, "engine": {}}
    plain: dict[tuple[int, ...], Trace] = {}  # replicas may round their way to other tokens
    for sample, *sides in gathered:
        if (tokens := tuple(sample.tokens)) not in plain:
            plain[tokens] = _in_transformers(model, sample, rollout.temperature)
        for worst, trace in zip(errors.values(), sides, strict=True):
            for place, values in trace.items():
                error = _error(place, values, plain[tokens][place], sample.prompt_length)
                worst[place] = max(worst.get(place, 0), error)
    for side, worst in errors.items():
        yield _finding(side, {place: worst[place] for place in plain[tokens]}, job.dtype)


def _in_engine(job: Job, engine: VllmEngine) -> tuple[Sample, Trace]:
    sample = Sample.from_prompt(job.prompts.tokens(0)[-_PROMPT_TOKENS:])
    count = min(_NEW_TOKENS, job.sampling.remaining((0, 0), sample))
    engine.add(replace(job.sampling.request((0, 0), sample, count), stop_ids=()))
    with engine.recording() as trace:
        while engine.busy:
            for delta in engine.step():
                sample.extend(delta.tokens, delta.logprobs, version=0)
    sample.finish, sample.score = "length", Score(0)
    return sample, trace | {OUTPUT: sample.tensor("logprobs")}


def _in_trainer(actor: TrainEngine, sample: Sample) -> Trace:
    fields = {name: [sample.tensor(name)] for name in ("tokens", "versions")}
    batch = Batch([EpisodeSummary.of((0, 0), sample, 0, 0)], fields, {}, 0, sample.sampled, 1)
    with recording(actor.chunks) as trace:
        actor.infer(batch, into=OUTPUT)  # type: ignore[arg-type]
    return trace | ({OUTPUT: fields[OUTPUT][0]} if OUTPUT in fields else {})


@torch.no_grad()
def _in_transformers(
    model: transformers.PreTrainedModel, sample: Sample, temperature: float
) -> Trace:
    tokens, body = sample.tensor("tokens").long(), model.model
    with traces.recording(traces.places(body.embed_tokens, body.layers), lambda x: x) as trace:
        log_probs = (model(tokens[None, :-1]).logits[0] / temperature).log_softmax(-1)
    return trace | {
        OUTPUT: torch.cat([torch.zeros(1), log_probs.gather(1, tokens[1:, None])[:, 0]])
    }


def _error(place: str, ours: torch.Tensor, plain: torch.Tensor, prompt_length: int) -> float:
    """The mean over tokens: absolute for log-probs, and relative for hidden states."""
    if place == OUTPUT:
        errors = (ours - plain)[prompt_length:].abs()
    else:
        ours, plain = ours[:prompt_length], plain[:prompt_length]
        errors = (ours - plain).norm(dim=1) / plain.norm(dim=1).clamp(min=1e-12)
    return errors.mean().nan_to_num(torch.inf).item()


def _finding(side: str, errors: dict[str, float], dtype: torch.dtype) -> Finding:
    before = 0.0
    for place, error in errors.items():
        if error > _TOLERANCE[dtype]:
            return Finding(
                "FAIL",
                f"parity: the {side} first differs from transformers at {place}, by {error:.1e}; "
                f"up to there by at most {before:.1e}",
            )
        before = max(before, error)
    return Finding("ok", f"parity: the {side} is within {before:.1e} of transformers throughout")
