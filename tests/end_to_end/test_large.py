"""Whole runs with experts, context parallel, interleaved stages and LoRA."""

import peft
import pytest
import torch

from megarl.cli import export
from megarl.utils.errors import UserError
from tests.end_to_end.test_newcomer import doctor
from tests.support import oracle
from tests.support.models import load_model
from tests.support.runs import assert_replays, dumps, step_metrics, write_prompts

TOKENS = torch.arange(3, 60)[None]
TP2, PP2 = "actor.tensor_parallel=2", "actor.pipeline_parallel=2"
EP2, CP2 = "actor.expert_parallel=2", "actor.context_parallel=2"
WIDE_ENGINE = "rollout.tensor_parallel=2"
JOURNEYS = {  # the model, then ranks and keys for each step
    "EP2xTP2-EP2": ("qwen3_moe", (4, EP2, TP2, WIDE_ENGINE), (2, EP2), (1,)),
    "mixtral": ("mixtral", (2, EP2), (2, PP2, WIDE_ENGINE)),
    "CP2xTP2-virtual-CP2": (
        "mistral",
        (4, CP2, TP2),
        (2, PP2, "actor.virtual_pipeline=2"),
        (2, CP2),
    ),
}


def travel(train, name, legs, *keys):
    """One step at each layout, each from the checkpoint of the last. The first leg takes two."""
    for steps, (ranks, *layout) in enumerate(legs, 2):
        run = train(ranks, *layout, *keys, f"trainer.steps={steps}", model=name)
    assert all(m["training/rollout_probs_diff_max"] < 1e-4 for m in step_metrics(run))
    return run


def assert_same_logits(model, other, tolerance=0.0):
    assert (model(TOKENS).logits - other(TOKENS).logits).abs().max() <= tolerance


@pytest.mark.parametrize(
    "journey",
    [
        pytest.param(journey, id=name, marks=() if name == "EP2xTP2-EP2" else pytest.mark.slow)
        for name, journey in JOURNEYS.items()
    ],
)
def test_a_run_across_layouts_equals_plain_training(train, model_folder, tmp_path, journey):
    name, *legs = journey
    run = travel(train, name, legs)
    assert_replays(model_folder(name), run)
    export.run(run, tmp_path / "exported")
    assert_same_logits(load_model(tmp_path / "exported"), load_model(run / "hf"))
    with pytest.raises(UserError, match=r"trained without model\.lora\.rank"):
        export.run(run, tmp_path / "adapter", as_adapter=True)


def test_lora_across_layouts(train, model_folder, tmp_path):
    keys = ["model.lora.rank=4", "algorithm.kl_coef=0.1", "actor.lr=3e-3"]
    run, base = travel(train, "qwen3", [(2, TP2), (2, PP2)], *keys), model_folder("qwen3")
    export.run(run, tmp_path / "merged")
    export.run(run, tmp_path / "adapter", as_adapter=True)
    export.run(run / "checkpoints" / "step_2", tmp_path / "earlier", as_adapter=True)
    trained = load_model(run / "hf")
    assert (trained(TOKENS).logits - load_model(base)(TOKENS).logits).abs().max() > 0.05
    assert_same_logits(load_model(tmp_path / "merged"), trained, 1e-5)
    for folder in (run / "adapter", tmp_path / "adapter"):
        assert_same_logits(peft.PeftModel.from_pretrained(load_model(base), folder), trained, 1e-4)

    # The last step started from the saved adapters, with the base model as its reference.
    model = peft.PeftModel.from_pretrained(
        load_model(base), tmp_path / "earlier", is_trainable=True
    )
    loss = oracle.grpo_loss(model, dumps(run)[-1], 0.7, reference=load_model(base), kl_coef=0.1)
    last = step_metrics(run)[-1]
    assert last["actor/grad_norm"] == pytest.approx(
        oracle.norm(oracle.gradients(model, loss)), rel=1e-4
    )
    assert last["actor/kl_loss"] > 1e-4


@pytest.mark.slow
def test_a_critic_beside_experts_and_adapters(train):
    run = travel(
        train, "qwen3_moe", [(2, EP2), (2, CP2)], "algorithm.name=ppo", "model.lora.rank=2"
    )
    assert all(m["critic/grad_norm"] > 0 < m["actor/grad_norm"] for m in step_metrics(run))
    assert step_metrics(run)[-1]["critic/values/mean"] > 0  # its head did not start anew


@pytest.mark.parametrize(
    ("name", "key", "message"),
    [
        ("llama", "actor.expert_parallel=2", "actor.expert_parallel needs a model with experts"),
        ("llama", "actor.moe_balance_coef=1", "actor.moe_balance_coef needs a model with experts"),
        ("llama", "actor.grouped_gemm=true", "actor.grouped_gemm needs a model with experts"),
        ("mixtral", "actor.expert_parallel=3", "does not divide this model's 4 experts"),
        ("llama", "actor.context_parallel=3", "does not divide this model's 4 attention heads"),
        (
            "llama",
            f"{PP2} actor.virtual_pipeline=3",
            "6 stages are more than this model's 4 layers",
        ),
        ("mistral", "rollout.max_total_length=201", "is more than the model's context, 200"),
    ],
)
def test_what_does_not_combine_is_refused(ranks, model_folder, tmp_path, name, key, message):
    keys = [
        f"model.path={model_folder(name)}",
        f"data.train_files={write_prompts(tmp_path / 'd.jsonl')}",
    ]
    assert message in ranks(1).run(doctor, [*keys, *key.split()], ranks=6)[0]
