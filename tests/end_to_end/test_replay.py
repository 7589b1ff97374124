"""Planted faults are marked and named, and recorded steps replay on other layouts."""

import json
import shutil

import pytest
import torch

from megarl.record.files import numbered_steps
from tests.end_to_end.test_images import MODEL, data  # noqa: F401
from tests.end_to_end.test_own_loop import loop_over_pairs
from tests.end_to_end.test_resume import FIXTURES
from tests.end_to_end.test_without_reward import distill, dpo  # noqa: F401
from tests.support import agents, oracle, planted, user_code
from tests.support.models import load_model
from tests.support.recorded import contents, inspect, replay_in_place
from tests.support.runs import (
    BIN,
    REWARDS,
    TEMPERATURE,
    arguments,
    dumps,
    launch,
    message_of,
    step_metrics,
    train_in_place,
    write_prompts,
)

slow = pytest.mark.slow


@pytest.fixture
def replay(ranks):
    def run(folder, step, *options, size=1):
        return ranks(size).run(replay_in_place, folder, step, "--json", *options)[0]

    return run


def assert_repeats(result, run, record_property=None, metric="actor/grad_norm"):
    (logged,) = (line[metric] for line in step_metrics(run) if line["step"] == result["step"])
    if record_property:
        record_property("norms", (result["grad_norm"], logged))
    assert logged > 0 and result["recorded_grad_norm"] == pytest.approx(logged, rel=1e-12)
    assert result["grad_norm"] == pytest.approx(logged, rel=1e-4)
    assert result["logprob_gap"] < 2e-3


def assert_shares_add_up(result):
    for parts in (result["groups"], result["tasks"]):
        assert sum(part["share"] for part in parts) == pytest.approx(1, abs=1e-3)


def in_order(tmp_path, rows, **columns):
    file = write_prompts(tmp_path / "rows.jsonl", rows)
    lines = [json.loads(line) | columns for line in file.read_text().splitlines()]
    file.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return [f"data.train_files={file}", "data.shuffle=false", f"trainer.steps={rows // 2}"]


def test_a_reward_that_is_too_large_on_one_row(train, ranks, replay, tmp_path):
    keys = [*in_order(tmp_path, 20), f"reward.function={planted.__file__}:one_row_too_large"]
    keys += ["algorithm.name=dr_grpo", "trainer.save_every=2", "actor.lr=1e-4"]
    run = train(1, *keys)
    marks = {mark["signal"]: mark for mark in inspect(run, "--json") if mark["step"] == 5}
    assert marks["reward"]["row"] == marks["gradient norm"]["row"] == planted.BAD_ROW
    top = inspect(run, "--step", 5, "--json", "--text")[0]
    assert (top["row"], top["score"]) == (planted.BAD_ROW, 100 * top["parts"]["share"])
    assert top["texts"]["why"].startswith("scaled by 100")
    (dumped,) = (s for s in dumps(run)[4] if (s["group"], s["sample"]) == (9, top["sample"]))
    assert top["sequences"][0]["prompt"] == dumped["prompt"]
    assert top["advantage"] == dumped["advantage"]
    assert numbered_steps(run / "checkpoints") == [4, 8, 10]
    assert "steps that can be replayed: 5, 9-10\n" in inspect(run)

    before = contents(run)
    result = replay(run, 5)
    assert_repeats(result, run)
    assert result["groups"][0]["row"] == planted.BAD_ROW and result["groups"][0]["share"] > 0.95
    assert "default  9" in ranks(1).run(replay_in_place, run, 5, "--group", 9, "--sample", 0)[0]
    assert contents(run) == before

    fork = [f"--config={run / 'config.yaml'}", f"trainer.fork_from={run / 'checkpoints/step_4'}"]
    fork += ["data.skip_rows=[9]", f"trainer.output_dir={tmp_path / 'fork'}", "trainer.steps=6"]
    ranks(1).run(train_in_place, [*fork, "trainer.save_every=0"])
    norms = [line["actor/grad_norm"] for line in step_metrics(tmp_path / "fork")]
    assert max(norms) < result["grad_norm"] / 10 and contents(run) == before
    assert_repeats(replay(tmp_path / "fork", 6), tmp_path / "fork")


@pytest.mark.parametrize("ends_the_run", [False, pytest.param(True, marks=slow)])
def test_an_environment_that_begins_to_fail(ranks, model_folder, tmp_path, ends_the_run):
    """Once most of the latest episodes have failed, the run ends before it logs that step."""
    rows, _, _ = in_order(tmp_path, 20, down_from=3)
    keys = ["data.shuffle=false", f"tasks.sandbox.{rows}", "tasks.sandbox.reward.function=null"]
    keys += [f"tasks.sandbox.rollout.environment={planted.__file__}:Sandbox", "trainer.steps=5"]
    keys += ["tasks.sandbox.weight=1", "tasks.text.weight=1", "rollout.episode_workers=1"]
    keys += ["trainer.steps=12", "rollout.n=8"] if ends_the_run else []
    keys += ["rollout.max_response_length=200"]  # a turn that is cut never reaches the sandbox
    keys = arguments(model_folder("llama"), tmp_path, *keys)
    if ends_the_run:
        assert "the sandbox is down" in ranks(1).run(message_of, keys)[0]
    else:
        ranks(1).run(train_in_place, keys)
    marks = [m for m in inspect(tmp_path / "run", "--json") if m["signal"] in ("failures", "crash")]
    assert marks[0]["step"] == 4 and marks[0]["row"] >= 3
    crashes = [mark["step"] for mark in marks if mark["signal"] == "crash"]
    assert crashes == [len(step_metrics(tmp_path / "run")) + 1] * ends_the_run
    for mark in marks:
        assert mark["task"] == "sandbox" and "ConnectionError: the sandbox is down" in mark["cause"]


def test_an_engine_that_misses_a_weight_sync(ranks, model_folder, replay, tmp_path):
    """At the default learning rate, where one update changes the weights least."""
    keys = arguments(model_folder("llama"), tmp_path, "trainer.steps=6", "actor.lr=1e-6")
    ranks(1).run(planted.miss_a_sync, keys, number=5)
    run = tmp_path / "run"
    print([line["training/fresh_probs_diff_mean"] for line in step_metrics(run)])
    assert [m["step"] for m in inspect(run, "--json") if m["signal"] == "mismatch"] == [5]
    result = replay(run, 5)
    logged = step_metrics(run)[4]["training/fresh_probs_diff_mean"]
    assert result["mismatch"] == pytest.approx(logged, rel=0.1)
    assert result["mismatch_with_earlier_weights"] < logged / 4


def test_a_record_of_format_1_opens_and_replays(replay):
    """The fixture must never be written anew: it stands for what users have on their disks."""
    run = FIXTURES / "record_1"
    episodes = inspect(run, "--step", 2, "--json", "--text")
    assert len(episodes) == 8 and all(row["sequences"][0]["response"] for row in episodes[:2])
    assert_repeats(replay(run, 2, f"model.path={FIXTURES / 'format_1' / 'base'}"), run)


def test_each_groups_part_and_each_token_are_autograds(train, replay, model_folder):
    run = train(2, "trainer.steps=1", "data.batch_size=3", "algorithm.entropy_coef=0.1")
    (samples,) = dumps(run)
    result = replay(run, 1, "--group", 1, "--sample", 2, "actor.tensor_parallel=2", size=2)
    assert_repeats(result, run)

    model = load_model(model_folder("llama"))
    counts = [sum(version >= 0 for version in sample["versions"]) for sample in samples]
    gradients = {}
    for group in range(3):
        own = slice(4 * group, 4 * group + 4)
        loss = oracle.grpo_loss(model, samples[own], TEMPERATURE, entropy_coef=0.1)
        parts = torch.autograd.grad(loss * sum(counts[own]) / sum(counts), [*model.parameters()])
        gradients[samples[own][0]["row"]] = torch.cat([part.flatten() for part in parts])
    whole = sum(gradients.values())
    assert len(result["groups"]) == 3
    for group in result["groups"]:
        own = gradients[group["row"]]
        assert group["grad_norm"] == pytest.approx(own.norm().item(), rel=1e-4)
        assert group["share"] == pytest.approx((own @ whole / (whole @ whole)).item(), abs=1e-4)

    sample = samples[6]
    logprobs, entropy = oracle.log_probs(model, sample["tokens"], sample["versions"], TEMPERATURE)
    expected = {
        "token": oracle.sampled_values(sample, "tokens"),
        "engine_logprob": oracle.sampled_values(sample, "logprobs"),
        "trainer_logprob": logprobs,
        "entropy": entropy,
        "weight": torch.full_like(logprobs, sample["advantage"] / sum(counts)),
    }
    for name, values in expected.items():
        assert [t[name] for t in result["tokens"]] == pytest.approx(values.tolist(), abs=1e-4)


@slow
def test_agents_at_tp2_pp2_replay_on_one_rank_without_the_users_code(
    train, tmp_path, record_property
):
    code = tmp_path / "code"
    code.mkdir()
    agent = shutil.copy(agents.__file__, code)
    loss = shutil.copy(user_code.__file__, code)
    rows = [{"seed": seed, "log": str(code / "log")} for seed in range(9)]
    (code / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = [f"rollout.agent={agent}:twice", f"data.train_files={code / 'rows.jsonl'}"]
    keys += [
        f"algorithm.advantage={loss}:above_the_worst",
        "reward.function=math",
        "reward.add_math=false",
    ]
    keys += ["actor.tensor_parallel=2", "actor.pipeline_parallel=2", "rollout.tensor_parallel=2"]
    keys += ["rollout.partial.mode=budget", "rollout.partial.oversample=2", "data.batch_size=4"]
    keys += ["actor.mini_batch_size=2", "rollout.episode_workers=1", "algorithm.kl_coef=0.1"]
    run = train(
        4, *keys, "rollout.max_response_length=60", "trainer.save_every=2", "trainer.steps=4"
    )
    assert step_metrics(run)[-1]["partial/stale_token_ratio"] > 0
    shutil.rmtree(code)

    status, output = launch(
        ["sh", "-c", f"{BIN / 'python'} -m megarl replay {run} --step 4 --json 2>{tmp_path}/log"]
    )
    assert status == 0, (tmp_path / "log").read_text()
    result = json.loads(output)
    assert (result["from_step"], len(result["updates"]), len(result["groups"])) == (2, 2, 4)
    assert_repeats(result, run, record_property)
    assert_shares_add_up(result)


TP, PP = "actor.tensor_parallel=2", "actor.pipeline_parallel=2"
LOSS = f"algorithm.loss={user_code.__file__}:squared"
CASES = {  # the model, and keys
    "ppo": ("llama", ["algorithm.name=ppo", PP, "actor.mini_batch_size=1", "actor.epochs=2"]),
    "dpo": ("llama", [TP, "actor.mini_batch_size=3", "trainer.save_every=2"]),
    "routes": ("qwen3_moe", ["actor.routing_replay=true", PP, "actor.moe_z_coef=0.01"]),
    "lora": ("qwen2", ["model.lora.rank=4", TP, "rollout.top_k=20", LOSS]),
    "distill": ("llama", ["actor.context_parallel=2", "rollout.top_p=0.9"]),
    "transformers": ("llama", ["model.implementation=transformers", "trainer.save_every=2"]),
    "images": (MODEL, ["model.vision.train=true", "actor.optimizer_offload=true"]),
}


@pytest.mark.parametrize(
    "case", [name if name == "dpo" else pytest.param(name, marks=slow) for name in CASES]
)
def test_a_step_of_two_ranks_replays_on_one(train, replay, request, case, record_property):
    model, keys = CASES[case]
    fixture = {"dpo": "dpo", "distill": "distill", "images": "data"}.get(case)
    run = train(2, *(request.getfixturevalue(fixture) if fixture else ()), *keys, model=model)
    result = replay(run, 3)
    assert_repeats(result, run, record_property)
    if case != "routes":  # the z-loss is no group's
        assert_shares_add_up(result)


@slow
def test_bfloat16_replays_with_the_engines_experts(train, replay, record_property):
    """There the trainer would choose other experts than the engine, unless it had its routes."""
    keys = ["model.dtype=bfloat16", "actor.routing_replay=true", "rollout.max_response_length=60"]
    run = train(1, *keys, model="glm4_moe")
    assert any(line["moe/router_disagreement"] for line in step_metrics(run))
    assert_repeats(replay(run, 3), run, record_property)
    in_float32 = replay(run, 1, "model.dtype=float32")
    assert in_float32["grad_norm"] == pytest.approx(in_float32["recorded_grad_norm"], rel=0.05)


@slow
def test_a_loop_of_ones_own_that_adds_up_two_steps_replays(ranks, replay, model_folder, tmp_path):
    ranks(2).run(loop_over_pairs, arguments(model_folder("llama"), tmp_path, "trainer.steps=4"))
    result = replay(tmp_path / "run", 4)
    assert_repeats(result, tmp_path / "run", metric="grad_norm")
    assert_shares_add_up(result)
    assert sorted(group["group"] for group in result["groups"]) == [4, 5, 6, 7]
    assert replay(tmp_path / "run", 3)["updates"] == []


@slow
def test_dropped_groups_are_recorded_and_a_resume_repeats_no_step(train, tmp_path):
    keys = ["algorithm.name=dapo", "algorithm.overlong_penalty=0", "trainer.save_every=1"]
    keys += [f"reward.function={REWARDS}:fails_on_one_row"]
    keys += ["rollout.deterministic=true", "trainer.keep_checkpoints=0", "trainer.steps=5"]
    run = train(2, *keys)
    whole = inspect(run, "--json", "--sort", "length")
    dropped = [row for row in whole if not row["in_batch"]]
    assert len(dropped) == 4 * sum(line["filter/dropped_groups"] for line in step_metrics(run))
    assert {row["row"] for row in dropped if row["failure"]} == {2}
    train(2, *keys, f"trainer.resume={run / 'checkpoints' / 'step_2'}")
    assert inspect(run, "--json", "--sort", "length") == whole
    assert "replayed: 1-5\n" in inspect(run)
    assert numbered_steps(run / "earlier" / "1" / "record" / "updates") == [3, 4, 5]
