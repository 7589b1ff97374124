"""megarl inside a user's own program: `megarl.train`, and the examples."""

import contextlib
import io
import re
import runpy
import subprocess
import sys
from unittest import mock

import pytest

from tests.support.rigged import write_speaker
from tests.support.runs import assert_replays, dumps, forget_parallel_state, launch, step_metrics
from tests.support.worlds import ROOT

EXAMPLES = ROOT / "examples"
STOCK_CALL = '<tool_call>{"name": "stock", "arguments": {"item": "nuts"}}</tool_call>'
NOTEBOOK = """
import gc, logging, os, signal, sys, warnings, weakref
import datasets, pytest
import megarl

logging.basicConfig(level=logging.INFO)
signal.signal(signal.SIGTERM, lambda *_: None)

def state():
    root = logging.getLogger()
    handlers = [signal.getsignal(number) for number in signal.Signals]
    return list(warnings.filters), root.level, list(root.handlers), handlers, os.getenv("RANK")

def config(name, *keys):
    keys += (f"model.path={sys.argv[1]}", f"trainer.output_dir={name}", "trainer.steps=3")
    keys += ("data.batch_size=2", "rollout.n=4", "rollout.max_response_length=20", "actor.lr=1e-3")
    return megarl.load_config(None, [*keys, "rollout.temperature=0.7", "trainer.dump_samples=true"])

before, seen, scale = state(), [], 3
rows = [{"prompt": f"question {i}", "answer": i} for i in range(5)]
with pytest.raises(megarl.UserError, match=r"train_data\\[1\\]"):
    megarl.train(config("none"), train_data=[rows[0], {"x": 1}])
first = megarl.train(
    config("first"),
    train_data=rows,
    reward=lambda solution_str, **_: scale * sum(map(str.isupper, solution_str)),
    callbacks=[lambda step, metrics: seen.append((step, metrics["actor/grad_norm"]))],
)
assert [step for step, _ in seen] == [1, 2, 3] and first.metrics["actor/grad_norm"] == seen[-1][1]

cycles = []
def drops_a_cycle(step, metrics):
    assert all(cycle() is None for cycle in cycles)
    litter = type("Litter", (), {})()
    litter.itself = litter
    cycles.append(weakref.ref(litter))

second = megarl.train(
    config("second", "rollout.max_turns=2", "rollout.tool_workers=2"),
    train_data=datasets.Dataset.from_list(rows),
    val_data=rows[:2],
    reward=lambda solution_str, **_: len(set(solution_str)),
    environment=lambda messages, extra_info: [{"role": "user", "content": "more"}],
    callbacks=[drops_a_cycle, lambda step, metrics: step == 2],
)
assert second.step == len(cycles) == 2 and (second.output_dir / "checkpoints" / "step_2").exists()
assert state() == before and gc.get_freeze_count() == 0
"""


@pytest.mark.slow
def test_train_runs_twice_in_plain_python(model_folder, tmp_path):
    code, output = launch([sys.executable, "-c", NOTEBOOK, model_folder("llama")], cwd=tmp_path)
    assert code == 0, output
    assert "validation val_data" in output and not (tmp_path / "none").exists()
    for name, steps in (("first", 3), ("second", 2)):
        assert len(step_metrics(tmp_path / name)) == steps
        assert_replays(model_folder("llama"), tmp_path / name)


def test_importing_is_light():
    program = "import sys, megarl; megarl.load_config, megarl.UserError; print(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert not {b"torch", b"transformers", b"vllm", b"megatron"} & set(result.stdout.split())


def run_example(world, name, folder, model, *keys):
    forget_parallel_state()
    with (
        mock.patch.object(sys, "argv", [name, f"model.path={model}", *keys]),
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize(
    ("name", "says", "metric", "value"),
    [
        ("textarena_game.py", ["[7]"], "num_turns/max", 3),  # a guess, and twice the same again
        ("reasoning_gym_task.py", ["<answer>1</answer>"], "num_turns/min", 2),
        ("agents_sdk.py", [STOCK_CALL], "num_turns/min", 3),
    ],
    ids=["textarena", "reasoning-gym", "agents-sdk"],
)
def test_an_example_on_another_package_trains(ranks, tmp_path, name, says, metric, value):
    keys = ["trainer.steps=1", "data.batch_size=2", "rollout.n=2", "rollout.episode_workers=1"]
    keys += ["rollout.max_turns=3", "algorithm.entropy_coef=1", "trainer.output_dir=run"]
    keys += ["rollout.temperature=2", "trainer.dump_samples=true"]
    ranks(1).run(run_example, name, tmp_path, write_speaker(tmp_path / "model", says), *keys)
    (metrics,) = step_metrics(tmp_path / "run")
    assert metrics[metric] == value and metrics["tools/failures"] == 0
    assert metrics["actor/grad_norm"] > 0
    heard = {"textarena_game.py": "The target number is", "agents_sdk.py": "tool\n"}
    assert any(
        heard.get(name, "Try once more") in s["response"] for s in dumps(tmp_path / "run")[0]
    )


def test_the_grpo_example_learns(ranks, model_folder, tmp_path):
    """A random model cannot add, but it can learn to be brief."""
    keys = ["actor.lr=3e-3", "trainer.steps=12", "actor.pipeline_parallel=2"]
    output, _ = ranks(2).run(run_example, "grpo.py", tmp_path, model_folder("llama"), *keys)
    scores = [float(text) for text in re.findall(r"score (\S+),", output)]
    assert len(scores) == 12 and min(scores[-3:]) > scores[0] + 0.004
    assert (tmp_path / "outputs" / "grpo" / "model.safetensors").exists()


def test_the_example_of_sft_and_then_rl(ranks, model_folder, tmp_path):
    (output,) = ranks(1).run(
        run_example, "sft_then_rl.py", tmp_path, model_folder("llama"), "trainer.steps=3"
    )
    folder = tmp_path / "outputs" / "sft_then_rl"
    losses = [metrics["actor/sft_loss"] for metrics in step_metrics(folder / "sft")]
    assert losses[-1] < losses[0] and len(step_metrics(folder / "rl")) == 3
    assert "sft/hf" in (folder / "rl" / "config.yaml").read_text() and "last step's score" in output
