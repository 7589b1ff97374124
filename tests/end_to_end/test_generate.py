"""`megarl generate` and `megarl bench`."""

import contextlib
import io
import re
import sys

import pyarrow.parquet
import pytest
import torch

from megarl.config import load_config
from tests.support import oracle
from tests.support.models import load_model
from tests.support.runs import (
    REWARDS,
    arguments,
    forget_parallel_state,
    launch,
    read_lines,
    write_prompts,
)


def settings(model, folder):
    return [
        f"model.path={model}",
        f"data.val_files={write_prompts(folder / 'rows.jsonl')}",
        f"reward.function={REWARDS}:starts_with_capital",
        "rollout.n=3",
        "rollout.max_response_length=12",
    ]


def generate_in_place(world, overrides, output):
    from megarl.cli import generate

    forget_parallel_state()
    generate.PROMPTS_PER_REPLICA = 2  # so that it takes several rounds
    generate.run(load_config(None, overrides), world, output)


def test_generate_on_one_rank_and_on_two(ranks, model_folder, tmp_path):
    options = settings(model_folder("llama"), tmp_path)
    command = [sys.executable, "-X", "importtime", "-m", "megarl", "generate", *options]
    code, output = launch([*command, "--output", tmp_path / "one.jsonl"])
    assert code == 0, output[-3000:]
    assert "vllm.entrypoints" in output and not re.search(r"\| +megatron", output)

    rows = read_lines(tmp_path / "one.jsonl")
    assert [(r["row"], r["sample"]) for r in rows] == [(i, j) for i in range(7) for j in range(3)]
    rewards = torch.tensor([row["reward"] for row in rows]).view(7, 3)
    assert rewards.flatten().tolist() == [row["response"][:1].isupper() for row in rows]
    assert f"rows/reward/mean@3 {rewards.mean():.4f}" in output
    assert f"rows/reward/pass@3 {rewards.amax(1).mean():.4f}" in output
    tokens, logprobs = rows[0]["tokens"], rows[0]["logprobs"]
    sampled = [0 if value else -1 for value in logprobs]
    expected, _ = oracle.log_probs(load_model(model_folder("llama")), tokens, sampled, 1.0)
    assert logprobs[-len(expected) :] == pytest.approx(expected.tolist(), abs=1e-4)

    ranks(2).run(generate_in_place, options, tmp_path / "two.parquet")
    table = pyarrow.parquet.read_table(tmp_path / "two.parquet").to_pylist()
    assert [row["tokens"] for row in table] == [row["tokens"] for row in rows]


@pytest.mark.slow
def test_bench_gives_each_back_end_the_same_work(model_folder, tmp_path):
    options = [*settings(model_folder("llama"), tmp_path), "data.batch_size=2", "trainer.steps=2"]
    lengths = ["--prompt-tokens=20", "--median-length=5"]
    code, output = launch([sys.executable, "-m", "megarl", "bench", "rollout", *options, *lengths])
    assert code == 0, output
    tokens = dict(re.findall(r"(\w+) step 2/2: (\d+) tokens", output))
    assert tokens["loop"] == tokens["blocking"] == tokens["zmq"]
    table = re.findall(r"^(\w+) +[\d.]+ +[\d.]+ +[\d.]+x", output, re.MULTILINE)
    assert table == ["loop", "blocking", "zmq", "stop", "budget", "keep_kv"]


@pytest.mark.slow
def test_bench_shows_the_oversample_that_auto_chose(model_folder, tmp_path):
    options = [*settings(model_folder("llama"), tmp_path), "data.batch_size=2", "trainer.steps=2"]
    options.append("--backends=loop,stop:auto")
    code, output = launch([sys.executable, "-m", "megarl", "bench", "rollout", *options])
    assert code == 0, output
    assert re.findall(r"(\w+) step 1/2: .*, oversample (\S+)", output) == [("stop", "1")]


def test_generate_samples_from_the_adapter(ranks, model_folder, tmp_path):
    import peft

    torch.manual_seed(0)
    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(load_model(model_folder("llama")), lora)
    adapted.save_pretrained(tmp_path / "adapter")
    options = [*settings(model_folder("llama"), tmp_path), f"model.lora.adapter={tmp_path}/adapter"]
    ranks(1).run(generate_in_place, options, tmp_path / "out.jsonl")
    row = read_lines(tmp_path / "out.jsonl")[0]
    sampled = [0 if value else -1 for value in row["logprobs"]]
    expected, _ = oracle.log_probs(adapted, row["tokens"], sampled, 1.0)
    plain, _ = oracle.log_probs(load_model(model_folder("llama")), row["tokens"], sampled, 1.0)
    assert row["logprobs"][-len(expected) :] == pytest.approx(expected.tolist(), abs=1e-4)
    assert (plain - expected).abs().max() > 0.01


def bench_train(world, overrides):
    from megarl.cli import bench
    from megarl.diagnostics.workload import Workload

    forget_parallel_state()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        bench.train(load_config(None, overrides), world, Workload(20, 5, sigma=0))
    return output.getvalue()


def test_bench_train_counts_the_work_and_leaves_no_files(ranks, model_folder, tmp_path):
    options = [*arguments(model_folder("llama"), tmp_path), "actor.skip_zero_advantage=false"]
    (output,) = ranks(1).run(bench_train, options)
    assert output.startswith("megarl 0.2.0: 1 rank on a CPU")
    assert "note: bench train does not use trainer.output_dir, trainer.dump_samples" in output
    # One cut prompt of 20 tokens, and all but the last token of 8 answers.
    assert re.search(r"tokens: 200 a step, [\d.]+ a second; 40 sampled, 52 computed", output)
    shares = dict(re.findall(r"^(\w+) +[\d.]+ s +([\d.]+)%$", output, re.MULTILINE))
    assert list(shares) == ["update_weights", "gen", "update_actor", "bookkeeping"]
    assert not (tmp_path / "run").exists()
