"""Runs for the report's tests, with text that must stay text."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from megarl.record import files
from tests.support import recorded

HOSTILE = "</pre></script><script>alert(1)</script><img src=x onerror=alert(1)>{{ 7 * 7 }}\"'"
PROMPT = "Fetch https://me:hunter22@host."
ANSWER = f"A 😀\n{HOSTILE}\u202e end"


def write_tokenizer(run):
    """Give a run's record a tokenizer with a token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    (run / files.RECORD).mkdir(exist_ok=True)
    (run / files.TOKENIZER).write_text(tokenizer.to_str(), "utf-8")
    return tokenizer


def add_step(run, step, rows, **metrics):
    """Write a step's episodes and tokens, and append its metrics."""
    tokenizer = write_tokenizer(run)
    ids = tokenizer.encode(PROMPT + ANSWER).ids
    recorded.write_episodes(run, step, rows)
    recorded.write_tokens(run, step, rows, ids, prompt_length=len(PROMPT))
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(recorded.metrics_of(step, **metrics)) + "\n")


def plant_spike(run, step):
    """Add a step whose first group's sample 1 scores 100. Of a third task, one episode fails."""
    rows = recorded.episode_rows(step)
    rows[1] |= {"score": 100.0, "advantage": 75.0, "texts": {HOSTILE: HOSTILE}}
    rows[2] |= {"finish": "length", "parts": {HOSTILE: 1.0}}
    rows[6] |= {"task": HOSTILE}
    rows[7] |= {"task": HOSTILE, "finish": "failure", "score": None, "advantage": None}
    rows[7] |= {"failure": f"Traceback (most recent call last):\nValueError: {HOSTILE}"}
    metrics = {"actor/grad_norm": 30.0, "critic/score/max": 100.0, "tools/failures": 1}
    add_step(run, step, rows, **metrics, **{f"task/{HOSTILE}/failures": 1})
