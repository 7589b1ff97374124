"""`megarl eval` gives what a run's own validation gave, for each way of naming the model."""

import json
import re
import sys

import pytest

from tests.support.recorded import contents
from tests.support.runs import BIN, forget_parallel_state, launch, read_lines

KEYS = ["rollout.val_n=4", "rollout.val_temperature=1", "trainer.steps=2", "actor.lr=0.03"]
KEYS += ["trainer.save_every=1", "trainer.eval_every=1"]


def eval_in_place(world, words, ks=None):
    from megarl.cli import evaluate
    from megarl.cli.eval_inputs import read_evaluation

    forget_parallel_state()
    return evaluate.run(read_evaluation(list(map(str, words)), None, ks, world.size), world)


@pytest.fixture
def validation_keys(tmp_path):
    """Validation has two sets and a reward of its own, which prints and fails on one row."""
    rows = [{"question": f"ab {i}", "answer": i, "data_source": "xy"[i % 2]} for i in range(10)]
    (tmp_path / "val.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "grader.py").write_text(
        "def grade(solution_str, ground_truth, **_):\n"
        "    print('grading', flush=True)\n"
        "    assert ground_truth != 3\n"
        "    return {'score': len(set(solution_str)), 'acc': solution_str[:1].isupper()}\n"
    )
    grader = f"reward.val_function={tmp_path / 'grader.py'}:grade"
    return [*KEYS, f"data.val_files={tmp_path / 'val.jsonl'}", grader]


def assert_equals_validation(results, run, steps):
    logged = {line["step"]: line for line in read_lines(run / "metrics.jsonl")}
    assert len(results) == 2 * len(steps)
    for record, step in zip(results, (step for step in steps for _ in "xy"), strict=True):
        source = record["source"]
        for ours, theirs in {"mean": "mean@4", "pass@4": "pass@4"}.items():
            expected = logged[step][f"val-core/{source}/reward/{theirs}"]
            assert record["metrics"][ours]["value"] == pytest.approx(expected)
        assert record["failures"] == logged[step][f"val-aux/{source}/failures"]


def test_a_checkpoint_and_its_run_score_as_in_validation(train, ranks, validation_keys):
    run = train(1, *validation_keys)
    before = contents(run)
    (report,) = ranks(1).run(eval_in_place, [run / "checkpoints" / "step_1", run])
    assert contents(run) == before
    assert_equals_validation(report["results"], run, [1, 2])
    assert [record["failures"] for record in report["results"]] == [0, 4, 0, 4]
    first, _, second, _ = (record["metrics"]["mean"]["value"] for record in report["results"])
    assert first != second
    assert report["differences"][0]["metrics"]["mean"]["value"] == pytest.approx(second - first)


@pytest.mark.slow
def test_the_command_on_a_model_an_adapter_and_two_ranks(train, model_folder, validation_keys):
    keys = ["model.lora.rank=2"]
    run = train(1, *validation_keys, *keys)
    output = run.parent / "results.json"

    def results_of(*command):
        code, log = launch(["bash", "-c", f'"$@" > {output}', "-", *command])
        assert code == 0, log[-3000:]
        return output.read_text(), log

    alone = [sys.executable, "-X", "importtime", "-m", "megarl", "eval", model_folder("llama")]
    text, log = results_of(*alone, "--config", run / "config.yaml", run / "adapter", "--json")
    assert "vllm.entrypoints" in log and not re.search(r"\| +megatron", log)
    assert_equals_validation(json.loads(text)["results"], run, [0, 2])

    on_two = [BIN / "torchrun", "--standalone", "--nproc_per_node=2", "-m", "megarl", "eval"]
    text, _ = results_of(*on_two, run / "checkpoints" / "step_1", "--k", "1,4")
    print(text)
    mean = read_lines(run / "metrics.jsonl")[1]["val-core/x/reward/mean@4"]
    assert text.startswith("samples of each prompt: 4, temperature 1.")
    assert re.search(rf"\nx +mean +pass@1 +pass@4 .*\n\S+ at step 1 +{mean:.4f} \(", text)

    code, log = launch([*alone[:1], *alone[3:], "--k", "0"])
    assert code and "Traceback" not in log and "--k" in log


@pytest.mark.slow
def test_bfloat16_and_an_engine_over_two_ranks(train, ranks, model_folder, validation_keys):
    run = train(2, *validation_keys, "model.dtype=bfloat16", "rollout.tensor_parallel=2")
    report, same = ranks(2).run(eval_in_place, [model_folder("llama"), run / "checkpoints"])
    assert report == same
    assert_equals_validation(report["results"], run, [0, 2])
