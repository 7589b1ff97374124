"""Whole training runs of the small models, and their replay in plain transformers."""

import copy
import itertools
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.support import oracle
from tests.support.models import load_model
from tests.support.worlds import ROOT

REWARDS = ROOT / "tests" / "support" / "rewards.py"
TEMPERATURE, LR = 0.7, 1e-3
REPEATABLE = [
    "rollout.partial.mode=stop",
    "rollout.partial.oversample=1.5",
    "rollout.deterministic=true",
    "rollout.max_response_length=100",
    "algorithm.kl_coef=0.1",
    "actor.warmup_steps=4",
]
BIN = Path(sys.executable).parent


def write_prompts(file, count=7):
    """Each prompt is longer than a block of the KV cache. "ab" is one token, "a" "b" two."""
    rows = [{"question": f"ab {i} " + "words " * (3 + i % 4), "answer": i} for i in range(count)]
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


def arguments(model, folder, *overrides):
    return [
        f"model.path={model}",
        f"data.train_files={write_prompts(folder / 'train.jsonl')}",
        f"trainer.output_dir={folder / 'run'}",
        f"reward.function={REWARDS}:capitals",
        f"rollout.temperature={TEMPERATURE}",
        f"actor.lr={LR}",
        "reward.workers=1",
        "data.batch_size=2",
        "rollout.n=4",
        "rollout.max_response_length=24",
        "trainer.steps=3",
        "trainer.dump_samples=true",
        *overrides,
    ]


def forget_parallel_state():
    """An earlier test in this process may have left an engine open, which a real job never does."""
    if "vllm" in sys.modules:
        from vllm.distributed import destroy_model_parallel
        from vllm.model_executor.layers import rotary_embedding

        destroy_model_parallel()
        rotary_embedding._ROPE_DICT.clear()  # engines share these, and a failed reload spoils one


def train_in_place(world, overrides):
    """`megarl train` inside a running world."""
    from megarl.cli import train
    from megarl.config import load_config
    from megarl.config.checks import check_training

    recipe = None
    if overrides[0].startswith("--config="):
        recipe, overrides = overrides[0].removeprefix("--config="), overrides[1:]
    config = load_config(recipe, overrides)
    check_training(config, world.size)
    forget_parallel_state()
    world.barrier()
    train.run(config, world)


def message_of(world, overrides):
    """The message with which `megarl train` refuses or ends a run."""
    from megarl.utils.errors import UserError

    with pytest.raises(UserError) as error:
        train_in_place(world, overrides)
    return str(error.value)


def torchrun(ranks, *options, script=ROOT / "launch" / "train.py"):
    return [BIN / "torchrun", "--standalone", f"--nproc_per_node={ranks}", *options, script]


def start(command, **options):
    return subprocess.Popen(
        [str(part) for part in command],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def has_ended(pid):
    """A process may vanish between two questions about it, so only one is asked."""
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return True


def kill_job(process):
    # torchrun gives each rank a session of its own, so killing its group is not enough.
    for victim in [process, *psutil.Process(process.pid).children(recursive=True)]:
        try:
            os.kill(victim.pid, signal.SIGKILL)
        except ProcessLookupError:
            continue


def finish(process, timeout=300):
    """The exit code and all output. The pipe closes only once no process of the job is left."""
    try:
        output, _ = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        kill_job(process)
        pytest.fail(f"the job hangs:\n{process.communicate()[0]}")
    return process.returncode, output


def launch(command, timeout=300, **options):
    return finish(start(command, **options), timeout)


def wait_until(condition, *jobs, timeout=180):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline or any(job.poll() is not None for job in jobs):
            for job in (job for job in jobs if job.poll() is None):
                kill_job(job)
            pytest.fail("waited in vain\n" + "".join(finish(job)[1] for job in jobs))
        time.sleep(0.01)


def read_lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def step_metrics(run):
    return [line for line in read_lines(run / "metrics.jsonl") if line["step"]]


def dumps(run):
    return [read_lines(run / "samples" / f"step_{m['step']}.jsonl") for m in step_metrics(run)]


def assert_fresh_tokens_agree(run, limit=1e-4, metric="training/fresh_probs_diff_max"):
    """Engine and trainer, on the tokens of the latest weights. A step may have none of those."""
    gaps = [line[metric] for line in step_metrics(run) if metric in line]
    assert gaps and max(gaps) < limit


def assert_same_run(run, other):
    """Bit for bit, but for times and memory."""

    def repeatable(folder):
        clocked = ("timing_s/", "perf/throughput", "perf/peak", "perf/mfu")
        lines = read_lines(folder / "metrics.jsonl")
        return [{k: v for k, v in line.items() if not k.startswith(clocked)} for line in lines]

    assert repeatable(run) == repeatable(other)
    assert dumps(run) == dumps(other)
    weights = "hf/model.safetensors"
    assert (run / weights).read_bytes() == (other / weights).read_bytes()


def assert_replays(
    model_folder, run, groups_per_update=None, epochs=1, kl_coef=0.0, kept_kv=False, **loss
):
    """Train again from the dumps. Log-probs, advantages, gradient norms and weights must agree."""
    model, base = load_model(model_folder), load_model(model_folder)
    optimizer, versions = oracle.adamw(model, LR), []
    for metrics, samples in zip(step_metrics(run), dumps(run), strict=True):
        versions.append(copy.deepcopy(model))
        groups = [list(g) for _, g in itertools.groupby(samples, lambda sample: sample["group"])]
        for group in ([s for s in lines if s["sequence"] == 0] for lines in groups):
            rewards = torch.tensor([sample["reward"] for sample in group], dtype=torch.float64)
            expected = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
            assert [s["advantage"] for s in group] == pytest.approx(expected.tolist(), abs=1e-6)
        groups = [[s for s in lines if max(s["versions"], default=-1) >= 0] for lines in groups]
        for sample in itertools.chain.from_iterable(groups):
            _assert_sampled_by_its_versions(sample, versions, kept_kv, loss.get("top"))

        norms, size = [], groups_per_update or len(groups)
        for first in list(range(0, len(groups), size)) * epochs:
            part = [sample for group in groups[first : first + size] for sample in group]
            others = {"old_model": versions[-1], "reference": base if kl_coef else None}
            total = oracle.grpo_loss(model, part, TEMPERATURE, kl_coef=kl_coef, **others, **loss)
            norms.append(oracle.take_step(model, optimizer, total))
        assert metrics["actor/grad_norm"] == pytest.approx(sum(norms) / len(norms), rel=1e-3)

    trained = load_model(run / "hf")
    for ours, theirs, start in zip(*(m.parameters() for m in (trained, model, base)), strict=True):
        assert (ours - theirs).abs().mean() < 2e-3 * (theirs - start).abs().mean()


@torch.no_grad()
def _assert_sampled_by_its_versions(sample, versions, kept_kv, top):
    if "logprobs" not in sample:
        return
    engine = oracle.sampled_values(sample, "logprobs")
    sampled_by = oracle.sampled_values(sample, "versions")
    # Over a kept cache only the first version's tokens have a plain counterpart.
    for version in sampled_by.unique()[: 1 if kept_kv else None]:
        plain, _ = oracle.log_probs(
            versions[version], sample["tokens"], sample["versions"], TEMPERATURE, top
        )
        # The replay's own weights drift from the run's by rounding.
        assert (engine - plain)[sampled_by == version].abs().max() < (2e-3 if version else 1e-4)
