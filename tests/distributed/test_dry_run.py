"""The dry run on meta tensors, against real runs and against the formulas that stand in for it."""

import pytest

from megarl.cli.plan import shaped
from megarl.config import load_config
from megarl.distributed import device
from megarl.dry_run.processes import measure
from megarl.planning import trainer_memory
from tests.support.families import FAMILIES
from tests.support.models import write_model
from tests.support.peak_memory import foreseen_peaks, measured_peak

BATCH = "data.batch_size=4 data.max_prompt_length=24 rollout.n=4 rollout.max_response_length=100"
PP2 = "actor.pipeline_parallel=2"


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """A dry run misses what a kernel allocates inside, such as a copy of a chunk of logits.

    So the vocabulary is small enough that its one chunk is a small part, as in a real model.
    """
    sizes = {"hidden_size": 128, "intermediate_size": 384, "vocab_size": 1024}
    return write_model(tmp_path_factory.mktemp("wide"), "qwen3", tie_word_embeddings=True, **sizes)


@pytest.mark.parametrize(
    ("size", "keys"),
    [(1, ""), (2, ""), (2, PP2), (1, "model.dtype=bfloat16 actor.recompute=true")],
    ids=["one", "DP2", "PP2", "recomputed-bfloat16"],
)
def test_it_foresees_the_peak_of_a_real_run(ranks, wide_model, size, keys):
    keys = f"{BATCH} actor.max_tokens_per_microbatch=448 {keys}".split()
    measured = ranks(size).run(measured_peak, wide_model, keys)
    assert foreseen_peaks(wide_model, keys, size) == pytest.approx(measured, rel=0.1)


def on_a_gpu(folder, keys, ranks):
    """The last stage's memory by a dry run, and by the formulas."""
    config = load_config(None, [f"model.path={folder}", *f"{BATCH} {keys}".split()])
    with device.planning_for_gpu(True), shaped(config, ranks) as job:
        stages = trainer_memory.estimated(job)
        return measure(job, len(stages) - 1), stages[-1]


def assert_same_state(dry, estimate):
    """Megatron pads its buffers, which shows in models as small as these."""
    assert dry.working > 0
    expected = estimate._replace(working=dry.working)._asdict()
    assert dry._asdict() == pytest.approx(expected, rel=0.08)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("qwen3", f"{PP2} actor.virtual_pipeline=2 actor.context_parallel=2"),
        ("llama", f"{PP2} algorithm.name=ppo algorithm.kl_coef=0.1"),
        ("qwen3", "model.lora.rank=8 algorithm.name=sft actor.recompute=true"),
        pytest.param("gpt2", "algorithm.name=ppo", marks=pytest.mark.slow),
        pytest.param("olmoe", "model.lora.rank=8 actor.recompute=true", marks=pytest.mark.slow),
        ("qwen3_moe", "actor.expert_parallel=2 actor.tensor_parallel=2 rollout.top_k=5"),
        ("qwen3_moe", "model.lora.rank=8 model.lora.experts=true"),
        pytest.param("gemma4_text", f"{PP2} actor.tensor_parallel=2", marks=pytest.mark.slow),
    ],
)
def test_the_formulas_count_the_state_that_the_trainer_holds(model_folder, model, keys):
    assert_same_state(*on_a_gpu(model_folder(model), keys, ranks=4))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FAMILIES, "qwen3_vl+tower"])
def test_every_family_runs_dry(model_folder, name):
    keys = "model.vision.enabled=true" if name.endswith("+tower") else ""
    assert_same_state(*on_a_gpu(model_folder(name), keys, ranks=2))
