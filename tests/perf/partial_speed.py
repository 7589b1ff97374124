"""Whole steps under `oversample=auto` against plain rollout, where decoding is bound by latency.

python -m tests.perf.partial_speed RESULTS.jsonl [--seed N] [--plot FILE.svg] [stop:0.5 ...]

A setting is `stop` or `keep_kv` with its `max_stale_ratio`. Plain rollout runs beside them, and
each ratio is within one call. The table and the plot show the means over all calls in RESULTS.

The gain is limited by `max_age`: the longest answer must end within five steps. Partial rollout
does not shorten the update.
"""

import argparse
import contextlib
import io
import json
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import megarl
from megarl.utils.errors import exit_now
from tests.perf.plot_staleness import svg

SETTINGS = ("stop:0.25", "stop:0.5", "stop:0.75", "keep_kv:0.5", "keep_kv:0.9")
FIRST_STEP = 5
WORKLOAD = [
    "data.train_files=builtin:arithmetic-train",
    "data.batch_size=4",
    "rollout.n=4",
    "rollout.max_response_length=1536",
    f"reward.function={Path(__file__).parents[1]}/support/rewards.py:capitals",
    "actor.skip_zero_advantage=false",
    "trainer.steps=24",
    "trainer.save_every=0",
    "trainer.resume=never",
]
PHASES = ("gen", "update_actor", "update_weights")


def write_model(folder):
    """Save a random Qwen3 over 256 bytes and 15 special tokens, two of which end an answer."""
    import torch
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    from tests.support.models import TEMPLATE

    special = ["<s>", "</s>", "<end>", *(f"<unused{number}>" for number in range(12))]
    symbols = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(symbols)}, merges=[]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token="</s>",
        extra_special_tokens=special,
        chat_template=TEMPLATE,
    ).save_pretrained(folder)
    config = transformers.Qwen3Config(
        vocab_size=len(symbols),
        num_hidden_layers=4,
        hidden_size=128,
        intermediate_size=256,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        max_position_embeddings=2048,
        eos_token_id=[1, 2],
    )
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).save_pretrained(folder)


def keys_of(setting):
    if setting == "plain":
        return []
    kind, limit = setting.split(":")
    keys = ["mode=stop", "max_age=4", "oversample=auto", f"max_stale_ratio={limit}"]
    keys.append(f"keep_kv={ {'stop': False, 'keep_kv': True}[kind] }")
    return [f"rollout.partial.{key}" for key in keys]


def measure(scratch, seed, setting):
    """Train under one setting, and return its speed, its stale share and its time by phase.

    The clock runs from callback to callback, so it also sees what lies between the phases.
    """
    keys = [f"model.path={scratch}/model", f"trainer.output_dir={scratch}/run"]
    config = megarl.load_config(None, [*WORKLOAD, *keys, f"trainer.seed={seed}", *keys_of(setting)])
    ends = []
    steps = []

    def record(step, metrics):
        ends.append(time.perf_counter())
        if step >= FIRST_STEP:
            steps.append(metrics)

    with contextlib.redirect_stdout(io.StringIO()):
        megarl.train(config, callbacks=[record])
    seconds = ends[-1] - ends[FIRST_STEP - 2]
    tokens = sum(m["perf/response_tokens"] for m in steps)
    stale = sum(m["perf/response_tokens"] * m["partial/stale_token_ratio"] for m in steps)
    return {
        "setting": setting,
        "tokens/s": tokens / seconds,
        "stale": stale / tokens,
        "oversample": statistics.fmean(m.get("partial/oversample", 1) for m in steps),
        "step": seconds / len(steps),
        **{phase: statistics.fmean(m[f"timing_s/{phase}"] for m in steps) for phase in PHASES},
    }


def summarize(results, plot):
    runs = defaultdict(list)
    for line in results.read_text().splitlines():
        run = json.loads(line)
        runs[run.pop("setting")].append(run)
    curves = defaultdict(lambda: [(0.0, 1.0)])
    for setting, own in sorted(runs.items()):
        means = {name: statistics.fmean(run[name] for run in own) for name in own[0]}
        each = ", ".join(f"{run['gain']:.2f}x at {run['stale']:.1%}" for run in own)
        print(f"{setting:<13}", *(f"{name} {mean:.3f} " for name, mean in means.items()), each)
        if setting != "plain":
            curves[setting.split(":")[0]].append((means["stale"], means["gain"]))
    if plot:
        plot.write_text(svg(curves))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("results", type=Path)
    parser.add_argument("settings", nargs="*", default=SETTINGS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_intermixed_args()
    order = list(arguments.settings)
    order.insert(len(order) // 2, "plain")  # in the middle, since the machine's speed drifts
    with tempfile.TemporaryDirectory() as scratch:
        write_model(Path(scratch, "model"))
        measured = [measure(scratch, arguments.seed, setting) for setting in order]
    plain = measured[order.index("plain")]["tokens/s"]
    with arguments.results.open("a") as file:
        for run in measured:
            print(json.dumps(run | {"gain": run["tokens/s"] / plain}), file=file)
    summarize(arguments.results, arguments.plot)
    exit_now(0)
