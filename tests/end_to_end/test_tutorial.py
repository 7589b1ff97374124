"""The snippets of docs/tutorial.md, as they stand, on a small random model."""

import contextlib
import re
import shlex
from pathlib import Path
from unittest import mock

import megarl
from tests.support.runs import forget_parallel_state, step_metrics
from tests.support.worlds import ROOT

BLOCKS = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.DOTALL)


def follow_the_tutorial(world, folder, model):
    from megarl.cli import data, train
    from megarl.distributed.runtime import sharing

    load = megarl.load_config

    def small(file=None, overrides=()):
        keys = [f"model.path={model}", "data.val_files=[]", "trainer.steps=2", "reward.workers=1"]
        return load(file, [*overrides, *keys])

    def run_command(line, *more):
        _, command, _, recipe, *keys = shlex.split(line, comments=True)
        config = small(recipe, [*keys, *more])
        data.run(config) if command == "data" else train.run(config, world)

    forget_parallel_state()
    with contextlib.chdir(folder), sharing(world), mock.patch.object(megarl, "load_config", small):
        for kind, text in BLOCKS:
            if kind == "json":
                Path("sums.jsonl").write_text(text)
            elif kind == "sh":
                commands = [line for line in text.splitlines() if line.startswith("megarl ")]
                for line in commands:
                    run_command(line)
            elif text.startswith("def score"):
                Path("brief.py").write_text(text)
                own = ["reward.function=brief.py:score", "trainer.output_dir=own"]
                run_command(commands[-1], *own)
            else:
                exec(text, {"__name__": "tutorial"})


def test_every_snippet_runs(ranks, model_folder, tmp_path):
    ranks(1).run(follow_the_tutorial, tmp_path, model_folder("llama"))
    for run in ("outputs/sums", "own", "outputs/brief", "outputs/best_of_n"):
        assert len(step_metrics(tmp_path / run)) == 2
    assert step_metrics(tmp_path / "own")[0]["critic/score/min"] < 0
    assert step_metrics(tmp_path / "outputs/best_of_n")[0]["grad_norm"] > 0
    assert (tmp_path / "outputs" / "own" / "model.safetensors").exists()
