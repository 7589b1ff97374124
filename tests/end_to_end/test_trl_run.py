"""A run as a TRL user sets it up: two weighted rewards, raw prompts, and the best model kept."""

import json

import pytest
from safetensors.torch import load_file

from megarl.observability.best import BestModel
from megarl.observability.report import page, runs
from tests.support.runs import REWARDS, dumps, read_lines, step_metrics

METRIC = "val-core/train/reward/mean@1"


def test_weighted_rewards_and_the_best_model_over_a_resume(train, tmp_path):
    keys = [
        f"reward.function=[{REWARDS}:length_if_even,{REWARDS}:capitals]",
        "reward.weights=[0.1,2]",
    ]
    keys += [f"data.val_files={tmp_path / 'train.jsonl'}", f"trainer.keep_best={METRIC}"]
    keys += ["data.raw_text_prompts=true", "trainer.eval_every=1", "data.shuffle=false"]
    run = train(1, *keys, "trainer.steps=1")
    (metrics,), (samples,) = step_metrics(run), dumps(run)
    lengths = [sum(v >= 0 for v in s["versions"]) for s in samples if s["row"] == 0]
    assert metrics["reward/length_if_even"] == pytest.approx(sum(lengths) / 4)
    expected = 0.1 * metrics["reward/length_if_even"] / 2 + 2 * metrics["reward/capitals"]
    assert metrics["critic/score/mean"] == pytest.approx(expected)
    assert samples[0]["prompt"].removeprefix("<s>") == "ab 0 " + "words " * 3
    assert "reward/length_if_even" in page.render([runs.Run.read(run)])

    train(1, *keys, "trainer.steps=2")
    best = max(read_lines(run / "metrics.jsonl"), key=lambda line: line[METRIC])
    record = json.loads((run / "best" / "best.json").read_text())
    assert record == {"step": best["step"], "metric": METRIC, "value": best[METRIC]}
    kept, last = (load_file(run / name / "model.safetensors") for name in ("best", "hf"))
    assert all(kept[name].equal(last[name]) for name in last) == (best["step"] == 2)
    assert not (run / "earlier").exists()


def choose_best(world, path):
    from megarl.config import load_config
    from megarl.observability.run_folder import RunFolder

    folder = RunFolder(world, load_config(None, [f"trainer.output_dir={path}"]))
    folder.refuse_foreign_entries()
    saved, name = [], "val-core/x/sft_loss"
    for values in ([3, 2, 4], [2.5, 1, float("nan")]):  # the second is a resumed job
        best = BestModel(folder, name, "rows", lambda target: target.mkdir(exist_ok=True))
        for value in values:
            best.consider(0, {name: value})
            saved.append(json.loads((path / "best" / "best.json").read_text())["value"])
    return saved


def test_a_lower_loss_is_better(ranks, tmp_path):
    assert ranks(1).run(choose_best, tmp_path) == [[3, 2, 2, 2, 1, 1]]
