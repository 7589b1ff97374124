"""Implements the checks of `megarl doctor`, beyond those that every run makes at its start."""

import importlib
import itertools
import math
import platform
from collections.abc import Iterator
from typing import NamedTuple

from megarl.build import Job
from megarl.compat.libraries import vllm_build
from megarl.distributed import device, installation
from megarl.dry_run.processes import confirmed
from megarl.models.reader import WeightReader
from megarl.models.spec import ModelSpec
from megarl.planning import trainer_memory
from megarl.planning.budget import budget_of
from megarl.planning.shape import JobShape
from megarl.rewards.reward import Reward
from megarl.rewards.transcript import Transcript
from megarl.tasks.math import as_answer
from megarl.tasks.task import Task
from megarl.utils.errors import UserError

_TESTED = {
    "torch": ("2.13.",),
    "transformers": ("5.19.",),
    "megatron.core": ("0.16.", "0.21."),
    "vllm": ("0.32.",),
}
_ROWS_TO_SCORE = 4


class Finding(NamedTuple):
    verdict: str  # ok, warn or FAIL
    text: str


def versions() -> Iterator[Finding]:
    found = [f"Python {platform.python_version()}"]
    for name, tested in _TESTED.items():
        try:
            version = importlib.import_module(name).__version__
        except Exception as error:  # a build for another torch raises anything
            yield Finding(
                "FAIL", f"{name} does not import: {error!r}. See docs/troubleshooting.md."
            )
            continue
        found.append(f"{name} {version}")
        if not version.startswith(tested):
            yield Finding("warn", f"{name} is {version}; megarl is tested on {'x, '.join(tested)}x")
    yield Finding("ok", f"versions: {', '.join(found)}")


def devices(is_planned: bool) -> Iterator[Finding]:
    name, gib = device.describe()
    yield Finding("ok", f"devices here: {name}, {gib:.0f} GiB")
    if is_planned:
        if vllm_build() == "cpu":
            yield Finding("warn", "vLLM is built for another device. Install the gpu extra.")
        return
    for check in installation.CHECKS:
        try:
            check()
        except UserError as error:
            yield Finding("FAIL", str(error))


def weights(spec: ModelSpec) -> Iterator[Finding]:
    if any(spec.folder.glob("*.safetensors")):
        yield Finding("ok", f"weights: {WeightReader(spec).fingerprint()}")
    else:
        yield Finding("warn", f"weights: none in {spec.folder} yet, so only the shape is checked")


def data(job: Job) -> Iterator[Finding]:
    """Report the size of each data set, and show each task's first prompt as the model reads it."""
    for inputs, task in zip(job.inputs, job.tasks, strict=True):
        yield _size(inputs.training.key, task)
        for validation in job.validation_tasks:
            if inputs.validation and validation.name == task.name:
                yield _size(inputs.validation.key, validation)
        most_running = task.environment.most_running_episodes
        if most_running:
            key = task.environment.key
            yield Finding("ok", f"{key}: each engine runs at most {most_running} episodes at once")
        text = task.prompts.as_the_model_reads()
        if text:
            renderer = task.renderer
            stops = ", ".join(renderer.decode([id], skip_special=False) for id in renderer.stop_ids)
            yield Finding(
                "ok", f"the model reads the first prompt as {text!r:.4000}\nand stops at {stops}"
            )
    if not job.prompting.renderer.tokenizer.chat_template:
        yield Finding("warn", "the model has no chat template; messages are joined by empty lines")


def _size(key: str, task: Task) -> Finding:
    prompts = task.prompts
    return Finding("ok", f"{key}: {prompts.epoch_size} prompts of up to {prompts.longest} tokens")


def reward(scorer: Reward, task: Task) -> Iterator[Finding]:
    """Try a reward on a few rows, once with the label as the answer and once with a non-answer."""
    pairs = []
    count = min(_ROWS_TO_SCORE, task.prompts.epoch_size)
    for row in map(task.prompts.row, itertools.islice(task.prompts.positions_from(0), count)):
        transcripts = []
        for answer in (as_answer(row.ground_truth), "I do not know."):
            completion = [{"role": "assistant", "content": answer}]
            (ids,) = task.renderer.encode([answer])
            transcripts.append(Transcript(row.messages, completion, answer, answer, ids, step=0))
        scores = [future.result() for future in scorer.submit(row, transcripts)]
        failure = next((score.failure for score in scores if score.failure), None)
        if failure:
            yield Finding("FAIL", f"{scorer.key} fails on {row.where}: {failure}")
            return
        pairs.append([math.nan if score.value is None else score.value for score in scores])
    text = f"{scorer.key} gives the label, and no answer: " + ", ".join(
        f"{right:g} and {wrong:g}" for right, wrong in pairs
    )
    if all(right > wrong for right, wrong in pairs):
        yield Finding("ok", text)
    else:
        yield Finding("warn", f"{text}. If answers should state the label, check both.")


def judge(scorer: Reward) -> Iterator[Finding]:
    """Name the judge that a reward calls. The reward can be tried only once that is loaded."""
    assert scorer.judge is not None
    model = scorer.judge.model
    yield Finding(
        "ok",
        f"{scorer.key} calls {model.key}={model.name}, which has a chat template and "
        f"{model.weight_bytes / device.GIB:.2f} GiB of weights. --parity loads it, and tries the "
        "reward",
    )


def memory(job: JobShape, device_gib: float) -> Iterator[Finding]:
    """List each pipeline stage's memory by phase, and compare the peak with the device's."""
    budget = budget_of(job, trainer_memory.estimated(job), device_gib * device.GIB)
    try:
        (budget,) = confirmed([budget])
    except Exception as error:  # a user's own layer may need values, which meta tensors lack
        yield Finding("warn", f"memory is by formulas alone, since the dry run failed: {error!r}")
    ranks_per_stage = job.ranks // len(budget.stages)
    lines = []
    for number, stage in enumerate(budget.stages):
        first = number * ranks_per_stage
        last = first + ranks_per_stage - 1
        who = f"rank {first}" if first == last else f"ranks {first} to {last}"
        for phase, parts in budget.phases(stage).items():
            sizes = [f"{name} {size / device.GIB:.2f}" for name, size in parts.items() if size]
            total = sum(parts.values()) / device.GIB
            lines.append(f"{who}, {phase}: {total:.2f} GiB ({'; '.join(sizes)})")
    if device.is_gpu():
        lines.append(f"each rank pins up to {budget.pinned / device.GIB:.2f} GiB of host memory")

    peaks = [budget.peak_of(stage) / device.GIB for stage in budget.stages]
    # On a CPU all ranks share the machine's memory.
    needed = max(peaks) if device.is_gpu() else sum(peaks) * ranks_per_stage
    text = f"memory: about {max(peaks):.2f} GiB on the fullest rank"
    text += f", so {needed:.1f} of the device's {device_gib:.0f} GiB"
    verdict = "ok"
    if not budget.holds_a_sequence:
        verdict = "FAIL"
        text += f". That leaves the KV cache no room for a sequence of {job.longest} tokens"
    elif round(needed, 2) > device_gib:
        verdict = "FAIL" if needed > 1.25 * device_gib else "warn"
    if verdict != "ok":
        spread = "Raise TP or PP" if job.actor.implementation == "megatron" else "Use LoRA"
        text += f". {spread}, lower actor.max_tokens_per_microbatch, or set actor.recompute."
        if job.judges:
            text += " A judge takes less with a higher rollout.tensor_parallel."
        text += " `megarl plan` lists the layouts that fit some GPUs."
    yield Finding(verdict, "\n".join([text, *lines]))
