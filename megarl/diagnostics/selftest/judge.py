"""Checks that a judge is served beside each engine replica, and answers alike after its sleep."""

import contextlib
import shutil
from pathlib import Path

import torch
import transformers

from megarl.config import DEFAULT_TASK, Config
from megarl.diagnostics.selftest.checks import Measure
from megarl.distributed import device
from megarl.distributed.world import World
from megarl.judge.judges import Judges, ranks_beside_leader
from megarl.judge.model import find_judges
from megarl.judge.process import Judge

_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_QUESTION = "Which of these two answers is the better one?"
_MIB = 2**20


def check(config: Config, world: World) -> list[Measure]:
    """Serve the model at `model.path` as the judge, from a copy at `reward.judge`."""
    assert config.reward.judge and config.reward.judge_kv_cache_gb
    folder = Path(config.reward.judge)
    if world.rank == 0:
        shutil.copytree(config.model.path, folder)
        (folder / "chat_template.jinja").write_text(_TEMPLATE)
    node_size = ranks_beside_leader(world, config.rollout.tensor_parallel)  # also a barrier
    expected = _plain_logprob(folder)
    with contextlib.closing(Judges(world, config)) as judges:
        judge = judges.judge_for(find_judges(config, [DEFAULT_TASK], node_size)[DEFAULT_TASK])
        judges.start(sleeps=True)
        before = _gap(judge, expected)
        awake = device.used_bytes()
        judges.sleep()
        freed = (awake - device.used_bytes()) / _MIB
        judges.wake()
        after = _gap(judge, expected)
    limit = 0.1 if device.is_gpu() else 1e-3
    measures = [Measure("before sleep", before, limit), Measure("after it", after, limit)]
    if device.sleep_frees_memory():
        leaders = world.all_gather(freed)[:: config.rollout.tensor_parallel]
        half_the_cache = config.reward.judge_kv_cache_gb * 512
        measures.append(Measure("MiB freed by it", min(leaders), half_the_cache, is_floor=True))
    return measures


@torch.no_grad()
def _plain_logprob(folder: Path) -> float:
    """Return the log-prob of the likeliest token after the question, by transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    logits = model(tokenizer(_QUESTION, return_tensors="pt").input_ids).logits[0, -1]
    return float(logits.log_softmax(-1).max())


def _gap(judge: Judge, expected: float) -> float:
    """Return how far that log-prob is off in a judge's reply, or 0 on a rank without a judge."""
    if not judge.is_started:
        return 0.0
    reply = judge.chat(_QUESTION, max_tokens=1, temperature=0, logprobs=True)
    return abs(float(reply["choices"][0]["logprobs"]["content"][0]["logprob"]) - expected)
