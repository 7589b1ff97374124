"""These tests repeat runs of SFT, DPO and distillation in plain transformers, from their dumps."""

import itertools
import json
import math
import shutil
from unittest import mock

import pytest
import torch
import transformers

from megarl.training.inspection import whole_gradients
from tests.distributed.layouts import TOLERANCE
from tests.support import oracle, user_code
from tests.support.models import END, EOS, MODELS, load_model, make_tokenizer, write_model
from tests.support.runs import (
    LR,
    TEMPERATURE,
    arguments,
    assert_same_run,
    dumps,
    message_of,
    read_lines,
    step_metrics,
    train_in_place,
)

LAYOUTS = {
    "TP2xPP2": (4, "qwen3", "actor.tensor_parallel=2 actor.pipeline_parallel=2"),
    "CP2xDP2": (4, "llama", "actor.context_parallel=2"),
    "EP2": (2, "qwen3_moe", "actor.expert_parallel=2"),
}
BETA = 0.3
at_layouts = pytest.mark.parametrize(("size", "model", "layout"), LAYOUTS.values(), ids=LAYOUTS)


def conversation(number):
    turns = [("system", "Be brief."), ("user", f"q {number}"), ("assistant", f"answer {number}")]
    turns += [("user", "why?"), ("assistant", "x" * number)] * (number % 2)
    return [{"role": role, "content": content} for role, content in turns]


def weight_of(row):
    return 0.25 if row == 2 else 1.0


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.fixture
def sft(tmp_path):
    rows = [{"messages": conversation(i)} for i in range(6)]
    rows[2]["messages"][-1]["weight"] = weight_of(2)
    file = write_rows(tmp_path / "talk.jsonl", rows)
    return ["algorithm.name=sft", f"data.train_files={file}", f"data.val_files={file}"]


def preference(number):
    return {
        "prompt": conversation(number)[:-1],
        "chosen": [{"role": "assistant", "content": f"yes {number}"}],
        "rejected": [{"role": "assistant", "content": "no" + " no" * number}],
    }


@pytest.fixture
def dpo(tmp_path):
    rows = [preference(i) for i in range(6)]
    for side in ("chosen", "rejected"):
        rows[2][side][0]["weight"] = weight_of(2)
    file = write_rows(tmp_path / "pairs.jsonl", rows)
    keys = ["algorithm.name=dpo", f"algorithm.beta={BETA}", "data.batch_size=6"]
    return [*keys, f"data.train_files={file}", f"data.val_files={file}"]


@pytest.fixture
def distill(tmp_path):
    """Return the keys for distillation from a teacher of another family, width and depth."""
    teacher = write_model(tmp_path / "teacher", **MODELS["qwen2"], num_hidden_layers=6, seed=3)
    return ["algorithm.name=distill", f"algorithm.teacher={teacher}", "reward.function=math"]


def first_gradients(world, overrides, steps=1):
    from megarl.training.engine import TrainEngine

    step = TrainEngine.optim_step
    found = []

    def recording(engine, lr):
        result = step(engine, lr)
        found.append(whole_gradients(engine))
        return result

    with mock.patch.object(TrainEngine, "optim_step", recording):
        train_in_place(world, [*overrides, "actor.grad_clip=0", f"trainer.steps={steps}"])
    return found[0]


def log_probs(model, sample, temperature=TEMPERATURE):
    return oracle.log_probs(model, sample["tokens"], sample["versions"], temperature)[0]


def sft_loss(model, samples):
    return -torch.cat([weight_of(s["row"]) * log_probs(model, s, 1.0) for s in samples]).mean()


def dpo_margins(model, reference, samples):
    """Return each pair's margin. In a dump, a chosen answer comes just before its rejected one."""
    log_ratios = [
        weight_of(s["row"]) * (log_probs(model, s, 1.0) - log_probs(reference, s, 1.0).detach())
        for s in samples
    ]
    rewards = BETA * torch.stack([each.sum() for each in log_ratios])
    return rewards[0::2] - rewards[1::2]


@torch.no_grad()
def with_one_stop_token(model, sample, stop_ids):
    """Return the sampled tokens' log-probs, where any stop token has the mass of all of them."""
    tokens = torch.tensor(sample["tokens"])
    probs = (model(tokens[None]).logits[0, :-1] / TEMPERATURE).softmax(-1)
    probs[:, stop_ids] = probs[:, stop_ids].sum(-1, keepdim=True)
    return probs.gather(1, tokens[1:, None])[torch.tensor(sample["versions"][1:]) >= 0, 0].log()


def distillation(model, teachers, samples, cap=None):
    """Return the loss at a step's first update, where the ratio is 1, and the reverse KL.

    `teachers` has each task's teacher, with the stop tokens that the student lacks.
    """
    losses = []
    gaps = []
    for sample in samples:
        new = log_probs(model, sample)
        old = new.detach()
        teacher, own_stop_ids = teachers[sample["task"]]
        log_q = with_one_stop_token(teacher, sample, [EOS, END, *own_stop_ids])
        gaps.append(with_one_stop_token(model, sample, [EOS, END]) - log_q)
        goes_on = torch.isin(oracle.sampled_values(sample, "tokens"), torch.tensor(own_stop_ids))
        cost = gaps[-1].where(~goes_on, gaps[-1].clamp(min=0))
        weight = (
            (old - oracle.sampled_values(sample, "logprobs")).exp().clamp(max=cap) if cap else 1
        )
        losses.append(weight * cost * (new - old).exp())
    return torch.cat(losses).mean(), torch.cat(gaps).mean().item()


@at_layouts
def test_sft_gradients(ranks, model_folder, tmp_path, sft, size, model, layout, record_property):
    settings = arguments(model_folder(model), tmp_path, *sft, *layout.split(), "data.batch_size=6")
    found = ranks(size).run(first_gradients, settings)[0]
    plain = load_model(model_folder(model))
    (samples,) = dumps(tmp_path / "run")
    (metrics,) = step_metrics(tmp_path / "run")
    loss = sft_loss(plain, samples)
    assert metrics["actor/sft_loss"] == pytest.approx(loss.item(), rel=1e-5)
    before = read_lines(tmp_path / "run" / "metrics.jsonl")[0]
    assert before["val-core/talk/sft_loss"] == pytest.approx(loss.item(), rel=1e-5)
    error = oracle.worst_relative_error(found, oracle.gradients(plain, loss))
    record_property("gradient_error", error)
    assert error < TOLERANCE

    for sample in samples:
        pairs = zip(sample["tokens"], sample["versions"], strict=True)
        trained = make_tokenizer().decode([token for token, version in pairs if version == 0])
        answers = [m["content"] for m in conversation(sample["row"]) if m["role"] == "assistant"]
        assert trained == "".join(f"{answer}<end>" for answer in answers)


@at_layouts
def test_dpo_gradients(ranks, model_folder, tmp_path, dpo, size, model, layout, record_property):
    """The second step is checked, since in the first the policy is its reference."""
    keys = [*dpo, *layout.split(), "actor.lr=1e-4", "actor.max_tokens_per_microbatch=90"]
    settings = arguments(model_folder(model), tmp_path, *keys)
    ranks(size).run(first_gradients, settings)
    policy = load_model(shutil.copytree(tmp_path / "run" / "hf", tmp_path / "after_one"))
    found = ranks(size).run(first_gradients, settings, 2)[0]

    first, second = step_metrics(tmp_path / "run")
    margins = dpo_margins(policy, load_model(model_folder(model)), dumps(tmp_path / "run")[1])
    loss = (1 + (-margins).exp()).log().mean()
    assert first["actor/dpo_loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert loss < 0.9 * math.log(2)
    assert second["actor/dpo_loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    assert first["val-core/pairs/dpo_loss"] == pytest.approx(loss.item(), rel=TOLERANCE)
    assert second["actor/dpo_margin"] == pytest.approx(margins.mean().item(), rel=TOLERANCE)
    assert second["actor/dpo_accuracy"] == pytest.approx((margins > 0).float().mean().item())
    error = oracle.worst_relative_error(found, oracle.gradients(policy, loss))
    record_property("gradient_error", error)
    assert error < TOLERANCE


def test_dpo_with_lora_and_two_tasks_has_the_loss_of_trls_trainer(train, model_folder, tmp_path):
    import datasets
    import trl

    rows = [preference(i) for i in range(6)]
    keys = ["algorithm.name=dpo", f"algorithm.beta={BETA}", "data.batch_size=6"]
    keys += ["data.train_files=", "model.lora.rank=4", "actor.pipeline_parallel=2"]
    keys += [f"tasks.few.data.train_files={write_rows(tmp_path / 'few.jsonl', rows[:2])}"]
    keys += [f"tasks.many.data.train_files={write_rows(tmp_path / 'many.jsonl', rows[2:])}"]
    run = train(2, *keys, "trainer.steps=1")
    policy = load_model(shutil.copytree(run / "hf", tmp_path / "after_one"))
    train(2, *keys, "trainer.steps=2")

    trainer = trl.DPOTrainer(
        policy,
        load_model(model_folder("llama")),
        trl.DPOConfig(str(tmp_path / "trl"), beta=BETA, use_cpu=True, bf16=False, report_to=[]),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=make_tokenizer(),
    )
    pairs = list(trainer.train_dataset)
    theirs = [p["prompt_ids"] + p[side] for p in pairs for side in ("chosen_ids", "rejected_ids")]
    assert sorted(sample["tokens"] for sample in dumps(run)[1]) == sorted(theirs)
    expected = trainer.compute_loss(policy, trainer.data_collator(pairs)).item()
    assert expected < 0.9 * math.log(2)
    assert step_metrics(run)[1]["actor/dpo_loss"] == pytest.approx(expected, rel=TOLERANCE)


def test_each_task_learns_from_its_teacher_despite_top_p_and_other_stop_tokens(
    ranks, model_folder, tmp_path, distill
):
    other = write_model(tmp_path / "other", **MODELS["qwen3"], seed=5)
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<done>", "<spare>"], special_tokens=True)
    tokenizer.save_pretrained(other)
    done = tokenizer.convert_tokens_to_ids("<done>")
    transformers.GenerationConfig(eos_token_id=done).save_pretrained(other)
    keys = [*distill, "data.train_files=", "data.batch_size=9", "rollout.n=2"]
    keys += [f"tasks.{name}.data.train_files={tmp_path / 'train.jsonl'}" for name in "abc"]
    keys += [f"tasks.b.algorithm.teacher={other}", "rollout.top_p=0.8", "actor.tensor_parallel=2"]
    found = ranks(2).run(first_gradients, arguments(model_folder("llama"), tmp_path, *keys))[0]

    (samples,) = dumps(tmp_path / "run")
    (metrics,) = step_metrics(tmp_path / "run")
    assert any(sample["task"] == "b" and sample["finish"] == "stop" for sample in samples)
    shared = load_model(tmp_path / "teacher"), []
    teachers = {"a": shared, "b": (load_model(other), [done]), "c": shared}
    student = load_model(model_folder("llama"))
    loss, kl = distillation(student, teachers, samples)
    assert metrics["distill/reverse_kl"] == pytest.approx(kl, rel=TOLERANCE)
    assert oracle.worst_relative_error(found, oracle.gradients(student, loss)) < TOLERANCE
    assert metrics["training/fresh_probs_diff_max"] < 1e-4


@at_layouts
def test_distillation_gradients(
    ranks, model_folder, tmp_path, distill, size, model, layout, record_property
):
    keys = [*distill, *layout.split(), "rollout.n=1", "data.batch_size=5"]
    found = ranks(size).run(first_gradients, arguments(model_folder(model), tmp_path, *keys))[0]
    (samples,) = dumps(tmp_path / "run")
    (metrics,) = step_metrics(tmp_path / "run")
    student = load_model(model_folder(model))
    loss, kl = distillation(student, {"default": (load_model(tmp_path / "teacher"), [])}, samples)
    assert metrics["distill/reverse_kl"] == pytest.approx(kl, rel=1e-4)
    error = oracle.worst_relative_error(found, oracle.gradients(student, loss))
    record_property("gradient_error", error)
    assert error < TOLERANCE


@pytest.mark.parametrize("algorithm", ["sft", "dpo", "distill"])
def test_a_lora_run_in_pieces_equals_an_unbroken_one(train, request, tmp_path, algorithm):
    keys = [*request.getfixturevalue(algorithm), "model.lora.rank=4", "trainer.steps=4"]
    whole = train(2, *keys, f"trainer.output_dir={tmp_path / 'whole'}", "trainer.eval_every=2")
    train(2, *keys, "trainer.eval_every=2", "trainer.steps=2")
    assert_same_run(train(2, *keys, "trainer.eval_every=2"), whole)
    assert (whole / "adapter" / "adapter_model.safetensors").exists()


@pytest.mark.slow
def test_distillation_with_partial_rollout_and_an_environment(
    train, model_folder, tmp_path, distill
):
    prose = "It depends on many things, and the people who study it do not agree. " * 2
    rows = write_rows(tmp_path / "rows.txt.jsonl", [{"prompt": p, "answer": prose} for p in "ab"])
    keys = [f"data.train_files={rows}", f"data.val_files={rows}", "trainer.steps=4"]
    keys += [f"rollout.environment={user_code.__file__}:three_turns", "data.max_prompt_length=40"]
    keys += ["rollout.partial.mode=budget", "rollout.partial.oversample=2"]
    run = train(2, *distill, *keys, "rollout.max_response_length=120")
    model = load_model(model_folder("llama"))
    teacher = load_model(tmp_path / "teacher")
    optimizer = oracle.adamw(model, LR)
    for metrics, samples in zip(step_metrics(run), dumps(run), strict=True):
        loss, kl = distillation(model, {"default": (teacher, [])}, samples, cap=2.0)
        assert metrics["distill/reverse_kl"] == pytest.approx(kl, rel=1e-3)
        norm = oracle.take_step(model, optimizer, loss)
        assert metrics["actor/grad_norm"] == pytest.approx(norm, rel=1e-3)
    samples = list(itertools.chain(*dumps(run)))
    assert any(s["turns"] > 1 for s in samples) and any(
        len(set(s["versions"])) > 2 for s in samples
    )
    assert step_metrics(run)[-1]["val-core/rows.txt/reverse_kl"] > 0


def test_a_teacher_with_another_vocabulary_is_refused(ranks, model_folder, tmp_path, distill):
    file = tmp_path / "teacher" / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["x"], vocabulary["y"] = vocabulary["y"], vocabulary["x"]
    file.write_text(json.dumps(tokenizer))
    (tmp_path / "teacher" / "model.safetensors").unlink()  # so it cannot have been loaded
    (message,) = ranks(1).run(message_of, arguments(model_folder("llama"), tmp_path, *distill))
    assert message.startswith("algorithm.teacher:") and "vocabulary" in message
    assert not (tmp_path / "run").exists()
