"""Whole runs on transformers' own layers, and the proof that such a run gives of itself."""

import contextlib
import io
import json
import shutil
from unittest import mock

import peft
import pytest
import torch
import transformers

from megarl.cli import export
from tests.end_to_end.test_eval import eval_in_place
from tests.end_to_end.test_families import output_of
from tests.end_to_end.test_without_reward import conversation, write_rows
from tests.support import oracle
from tests.support.fallback import ON_CPU_ENGINE, SETTINGS, each
from tests.support.models import load_model
from tests.support.runs import (
    TEMPERATURE,
    arguments,
    assert_fresh_tokens_agree,
    assert_replays,
    assert_same_run,
    dumps,
    message_of,
    step_metrics,
)

slow = pytest.mark.slow


def follow_updates(world, folder):
    """Returns what a script's policy prints, and its log-probs' largest gap and largest change."""
    import megarl
    from megarl.distributed.runtime import sharing
    from tests.support.runs import forget_parallel_state

    forget_parallel_state()
    keys = [
        f"model.path={folder}",
        "rollout.max_response_length=24",
        "rollout.max_total_length=128",
    ]
    gaps = []
    output = io.StringIO()
    config = megarl.load_config(None, keys)
    with sharing(world), contextlib.redirect_stdout(output), megarl.Policy(config) as policy:
        for _ in range(3):
            groups = policy.generate(["ab " + "words " * 6, "b"], n=2)
            sequences = [s for g in groups for e in g.episodes for s in e.sequences]
            sampled = torch.cat([torch.tensor(s.logprobs) for s in sequences])
            gaps.append((torch.cat(policy.logprobs(sequences)) - sampled).abs().max().item())
            policy.forward_backward(sequences, lambda logprobs, _: logprobs)
            policy.optim_step(1e-3)
        change = (torch.cat(policy.logprobs(sequences)) - sampled).abs().max().item()
    return output.getvalue(), max(gaps), change


@pytest.mark.parametrize("name", each([*SETTINGS, *ON_CPU_ENGINE], "ernie4_5_moe", "lfm2"))
def test_the_engine_follows_updates(ranks, model_folder, name, record_property):
    ((output, gap, change),) = ranks(1).run(follow_updates, model_folder(name))
    record_property("gap", gap)
    assert "agree on the first batch" in output and "agree after the first weight sync" in output
    assert output.count("agree") == 2
    assert gap < (1e-3 if name in ("bloom", "nemotron_h") else 1e-4)
    assert change > 0.01


@pytest.mark.parametrize("name", each(["arcee", "olmoe", "gemma2"], "arcee"))
def test_a_run_that_resumes_on_more_ranks_is_what_transformers_trains(
    train, model_folder, tmp_path, name
):
    """The reference is built after vLLM has patched Arcee's class."""
    keys = ["algorithm.kl_coef=0.1", "actor.recompute=true"]
    train(1, *keys, "trainer.steps=1", model=name)
    run = train(2, *keys, "trainer.steps=2", "actor.optimizer_offload=true", model=name)
    assert_replays(model_folder(name), run, kl_coef=0.1)
    export.run(run, tmp_path / "again")
    weights = "model.safetensors"
    assert (tmp_path / "again" / weights).read_bytes() == (run / "hf" / weights).read_bytes()


def ending_with_a_stale_engine(world, keys, name, loads):
    """The message of a run whose engine takes a tensor only in its first few loads."""
    from megarl.rollout.engine import VllmEngine

    load_weights = VllmEngine.load_weights
    copies = []

    def load_stale(engine, tensors):
        tensors = dict(tensors)
        copies.append(tensors[name].clone())
        load_weights(engine, (tensors | {name: copies[:loads][-1]}).items())

    with mock.patch.object(VllmEngine, "load_weights", load_stale):
        return message_of(world, keys)


@pytest.mark.parametrize(
    ("size", "name", "loads", "lr", "parts"),
    [
        # No update would be large enough to show this.
        (1, "model.layers.1.mlp.fc2.weight", 1, 1e-9, ("on the first batch", "at layer 1")),
        (2, "lm_head.weight", 2, 1e-2, ("after the first weight sync", "the LM head")),
    ],
)
def test_a_gap_ends_the_run_and_names_the_first_layer_that_differs(
    ranks, model_folder, tmp_path, size, name, loads, lr, parts
):
    keys = [f"actor.lr={lr}", "rollout.calculate_log_probs=false"]
    keys = arguments(model_folder("phi"), tmp_path, *keys)
    for message in ranks(size).run(ending_with_a_stale_engine, keys, name, loads):
        assert all(part in message for part in parts), message
    metrics = tmp_path / "run" / "metrics.jsonl"
    assert len(step_metrics(metrics.parent) if metrics.exists() else []) == loads - 1


@slow
@pytest.mark.parametrize(
    ("name", "part"),
    [("gpt_neo", "['GPTNeoForCausalLM'] are not supported"), ("mamba", "selective_scan")],
)
def test_a_model_that_vllm_cannot_run_is_refused(ranks, model_folder, tmp_path, name, part):
    (message,) = ranks(1).run(message_of, arguments(model_folder(name), tmp_path))
    assert message.startswith("model.path: vLLM cannot run") and part in message
    assert len(message) < 400


@slow
def test_a_fallback_models_checkpoint_is_evaluated_without_its_base(
    train, ranks, model_folder, tmp_path
):
    base = shutil.copytree(model_folder("gpt2"), tmp_path / "base")
    keys = [f"model.path={base}", f"data.val_files={tmp_path / 'train.jsonl'}", "trainer.steps=1"]
    run = train(1, *keys)
    shutil.rmtree(base)
    report = ranks(1).run(eval_in_place, [str(run / "checkpoints" / "step_1")])[0]
    expected = step_metrics(run)[-1]["val-core/train/reward/mean@1"]
    assert report["results"][0]["metrics"]["mean"]["value"] == pytest.approx(expected)


@slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt2", "algorithm.name=ppo rollout.top_k=20 rollout.top_p=0.9"),
        ("lfm2", "rollout.partial.mode=stop rollout.partial.keep_kv=true actor.offload=true"),
        ("cohere", "rollout.partial.mode=stop rollout.tensor_parallel=2 model.lora.rank=4"),
        ("olmoe", "algorithm.name=distill algorithm.teacher={gpt2}"),
        ("llama", "algorithm.name=distill algorithm.teacher={gpt2}"),
        ("gpt_oss", "model.implementation=transformers"),
    ],
)
def test_other_algorithms_and_rollouts(train, model_folder, name, keys):
    run = train(2, *keys.format(gpt2=model_folder("gpt2")).split(), model=name)
    assert all(line["actor/grad_norm"] > 0 for line in step_metrics(run))
    assert_fresh_tokens_agree(run)


@slow
@pytest.mark.parametrize("algorithm", ["sft", "dpo"])
def test_both_implementations_train_one_run_alike(train, tmp_path, algorithm):
    rows = [{"messages": conversation(number)} for number in range(6)]
    if algorithm == "dpo":
        rows = [{"prompt": f"q {n}", "chosen": "yes" * n + "!", "rejected": "no"} for n in range(6)]
    file = write_rows(tmp_path / "rows.jsonl", rows)
    keys = [f"algorithm.name={algorithm}", f"data.train_files={file}"]
    whole = train(1, *keys, f"trainer.output_dir={tmp_path / 'whole'}", model="mixtral")
    for steps, implementation in enumerate(["transformers", "megatron", "transformers"], 1):
        settings = [f"trainer.steps={steps}", f"model.implementation={implementation}"]
        run = train(2, *keys, *settings, model="mixtral")
    found, expected = ([line["actor/grad_norm"] for line in step_metrics(r)] for r in (run, whole))
    assert found == pytest.approx(expected, rel=1e-3)


@slow
def test_lora_in_bfloat16_resumes_exports_and_starts_another_run(train, model_folder, tmp_path):
    keys = ["model.dtype=bfloat16", "model.lora.rank=4", "trainer.steps=2", "algorithm.kl_coef=0.1"]
    whole = train(1, *keys, f"trainer.output_dir={tmp_path / 'whole'}", model="gpt2")
    train(1, *keys, "trainer.steps=1", model="gpt2")
    run = train(1, *keys, model="gpt2")
    assert_same_run(run, whole)
    export.run(run, tmp_path / "hf")
    assert (tmp_path / "hf/model.safetensors").read_bytes() == (
        run / "hf/model.safetensors"
    ).read_bytes()

    keys = [f"model.lora.adapter={run / 'adapter'}", f"trainer.output_dir={tmp_path / 'next'}"]
    (samples,) = dumps(train(1, *keys, "trainer.steps=1", model="gpt2"))
    model = peft.PeftModel.from_pretrained(load_model(model_folder("gpt2")), run / "adapter")
    for sample in samples:
        plain, _ = oracle.log_probs(model, sample["tokens"], sample["versions"], TEMPERATURE)
        assert (oracle.sampled_values(sample, "logprobs") - plain).abs().max() < 1e-4


@slow
@pytest.mark.parametrize("name", ["gpt2", "cohere", "falcon_h1"])
def test_the_doctor_compares_each_layer(ranks, model_folder, tmp_path, name):
    keys = arguments(model_folder(name), tmp_path)
    (output,) = ranks(1).run(output_of, "doctor", keys, 1, None, True)
    assert output.count("of transformers throughout") == 2 and "memory: about" in output
    assert ("dry run failed" in output) == (name == "falcon_h1")


OPENINGS = ["The movie was", "I think that", "My dog is", "Yesterday we", "The food here", "She"]


def teach_gpt2_to_use_commas(world, folder):
    """Returns what the trained policy writes greedily after each opening, and the run's scores."""
    import megarl
    from megarl.distributed.runtime import sharing
    from tests.support.runs import forget_parallel_state

    forget_parallel_state()
    keys = ["model.path=openai-community/gpt2", f"trainer.output_dir={folder}", "actor.lr=1e-4"]
    keys += ["data.batch_size=3", "rollout.n=6", "rollout.max_response_length=10"]
    keys += ["trainer.steps=14", "trainer.save_every=0", "rollout.max_total_length=64"]
    rows = [{"prompt": opening} for opening in OPENINGS]

    def commas(solution_str, **_):
        return min(solution_str.count(","), 3) / 3

    with sharing(world), megarl.Run(megarl.load_config(None, keys), rows, reward=commas) as run:
        for groups in run.batches():
            run.log(run.algorithm.step(groups.rollout, run.step + 1))
        greedy = run.policy.generate(OPENINGS, n=1, temperature=0.0)
    return [group.episodes[0].sequences[0] for group in greedy]


@slow
def test_gpt2_learns_and_its_export_generates_the_same(ranks, tmp_path, record_property):
    """It has neither a chat template nor a pad token."""
    (sequences,) = ranks(1).run(teach_gpt2_to_use_commas, tmp_path, timeout=600)
    scores = [line["critic/score/mean"] for line in step_metrics(tmp_path)]
    record_property("scores", json.dumps(scores))
    assert sum(scores[-3:]) / 3 > sum(scores[:3]) / 3 + 0.3
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    for sequence in sequences:
        prompt = torch.tensor([sequence.tokens[: sequence.prompt_length]])
        generated = model.generate(prompt, do_sample=False, max_new_tokens=10)
        assert generated[0].tolist() == sequence.tokens
