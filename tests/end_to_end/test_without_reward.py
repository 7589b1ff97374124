"""SFT and on-policy distillation, trained again in plain transformers from their dumps."""

import itertools
import json
from unittest import mock

import pytest
import torch

from megarl.training.inspection import whole_gradients
from tests.distributed.layouts import TOLERANCE
from tests.end_to_end.test_resume import message_of
from tests.support import oracle, user_code
from tests.support.models import MODELS, load_model, make_tokenizer, write_model
from tests.support.runs import (
    LR,
    TEMPERATURE,
    arguments,
    assert_same_run,
    dumps,
    read_lines,
    step_metrics,
    train_in_place,
)

LAYOUTS = {
    "TP2xPP2": (4, "qwen3", "actor.tensor_parallel=2 actor.pipeline_parallel=2"),
    "CP2xDP2": (4, "llama", "actor.context_parallel=2"),
    "EP2": (2, "qwen3_moe", "actor.expert_parallel=2"),
}
at_layouts = pytest.mark.parametrize(("size", "model", "layout"), LAYOUTS.values(), ids=LAYOUTS)


def conversation(number):
    turns = [("system", "Be brief."), ("user", f"q {number}"), ("assistant", f"answer {number}")]
    turns += [("user", "why?"), ("assistant", "x" * number)] * (number % 2)
    return [{"role": role, "content": content} for role, content in turns]


@pytest.fixture
def sft(tmp_path):
    rows = "".join(json.dumps({"messages": conversation(i)}) + "\n" for i in range(6))
    (file := tmp_path / "talk.jsonl").write_text(rows)
    return ["algorithm.name=sft", f"data.train_files={file}", f"data.val_files={file}"]


@pytest.fixture
def distill(tmp_path):
    """The teacher is of another family, width and depth."""
    teacher = write_model(tmp_path / "teacher", **MODELS["qwen2"], num_hidden_layers=6, seed=3)
    return ["algorithm.name=distill", f"algorithm.teacher={teacher}", "reward.function=math"]


def first_gradients(world, overrides):
    from megarl.training.engine import TrainEngine

    step, found = TrainEngine.optim_step, []

    def recording(engine, lr):
        result = step(engine, lr)
        found.append(whole_gradients(engine))
        return result

    with mock.patch.object(TrainEngine, "optim_step", recording):
        train_in_place(world, [*overrides, "actor.grad_clip=0", "trainer.steps=1"])
    return found[0]


def log_probs(model, sample, temperature=TEMPERATURE):
    return oracle.log_probs(model, sample["tokens"], sample["versions"], temperature)[0]


def sft_loss(model, samples):
    return -torch.cat([log_probs(model, sample, 1.0) for sample in samples]).mean()


def distillation(model, teacher, samples, cap=None):
    """The loss at the first update of a step, where the ratio is 1, and the reverse KL."""
    losses, gaps = [], []
    for sample in samples:
        new = log_probs(model, sample)
        old = new.detach()
        gaps.append(old - log_probs(teacher, sample).detach())
        weight = (
            (old - oracle.sampled_values(sample, "logprobs")).exp().clamp(max=cap) if cap else 1
        )
        losses.append(weight * gaps[-1] * (new - old).exp())
    return torch.cat(losses).mean(), torch.cat(gaps).mean().item()


@at_layouts
def test_sft_gradients(ranks, model_folder, tmp_path, sft, size, model, layout, record_property):
    settings = arguments(model_folder(model), tmp_path, *sft, *layout.split(), "data.batch_size=6")
    found, plain = ranks(size).run(first_gradients, settings)[0], load_model(model_folder(model))
    (samples,), (metrics,) = dumps(tmp_path / "run"), step_metrics(tmp_path / "run")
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
def test_distillation_gradients(
    ranks, model_folder, tmp_path, distill, size, model, layout, record_property
):
    keys = [*distill, *layout.split(), "rollout.n=1", "data.batch_size=5"]
    found = ranks(size).run(first_gradients, arguments(model_folder(model), tmp_path, *keys))[0]
    (samples,), (metrics,) = dumps(tmp_path / "run"), step_metrics(tmp_path / "run")
    student = load_model(model_folder(model))
    loss, kl = distillation(student, load_model(tmp_path / "teacher"), samples)
    assert metrics["distill/reverse_kl"] == pytest.approx(kl, rel=1e-4)
    error = oracle.worst_relative_error(found, oracle.gradients(student, loss))
    record_property("gradient_error", error)
    assert error < TOLERANCE


@pytest.mark.parametrize("algorithm", ["sft", "distill"])
def test_a_lora_run_in_pieces_equals_an_unbroken_one(train, request, tmp_path, algorithm):
    keys = [*request.getfixturevalue(algorithm), "model.lora.rank=4", "trainer.steps=4"]
    whole = train(2, *keys, f"trainer.output_dir={tmp_path / 'whole'}", "trainer.eval_every=2")
    train(2, *keys, "trainer.eval_every=2", "trainer.steps=2")
    assert_same_run(train(2, *keys, "trainer.eval_every=2"), whole)
    assert (whole / "adapter" / "adapter_model.safetensors").exists()


def test_distillation_with_partial_rollout_and_an_environment(
    train, model_folder, tmp_path, distill
):
    (rows := tmp_path / "rows.txt.jsonl").write_text('{"prompt": "no label"}\n{"prompt": "b"}\n')
    keys = [f"data.train_files={rows}", f"data.val_files={rows}", "trainer.steps=4"]
    keys += [f"rollout.environment={user_code.__file__}:three_turns", "data.max_prompt_length=40"]
    keys += ["rollout.partial.mode=budget", "rollout.partial.oversample=2"]
    run = train(2, *distill, *keys, "rollout.max_response_length=120")
    model, teacher = load_model(model_folder("llama")), load_model(tmp_path / "teacher")
    optimizer = oracle.adamw(model, LR)
    for metrics, samples in zip(step_metrics(run), dumps(run), strict=True):
        loss, kl = distillation(model, teacher, samples, cap=2.0)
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
