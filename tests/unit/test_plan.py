"""`megarl plan`, the division of a GPU between trainer and engine, and the GPU recipes."""

import contextlib
import json
import subprocess
import sys

import pytest

from megarl.cli import plan
from megarl.config import load_config
from megarl.config.checks import check_policy
from megarl.config.loading import named_keys
from megarl.distributed import device
from megarl.dry_run.processes import confirmed
from megarl.models import fit
from megarl.planning import layouts, trainer_memory
from megarl.planning.budget import budget_of, engine_share
from megarl.rollout.memory import parameter_count
from megarl.utils.errors import UserError
from tests.support.published import RECIPE_RANKS, write_config

GIB = device.GIB
KEEP_KV = ["rollout.partial.mode=stop", "rollout.partial.keep_kv=true"]


@pytest.fixture
def job_of(tmp_path_factory):
    """A recipe's job on its real model's shape, under a GPU's defaults."""
    with device.planning_for_gpu(True), contextlib.ExitStack() as stack:

        def job(recipe, *keys, ranks=None):
            folder = write_config(load_config(recipe).model.path, tmp_path_factory.mktemp("model"))
            config = load_config(recipe, [f"model.path={folder}", *keys])
            return stack.enter_context(plan.shaped(config, ranks or RECIPE_RANKS[recipe]))

        yield job


def budget_on(job, gib=80):
    return budget_of(job, trainer_memory.estimated(job), gib * GIB)


@pytest.mark.parametrize(
    ("recipe", "billions"),
    [
        ("dapo_qwen3.5_2b", 1.9),
        ("dapo_qwen3.5_35b_a3b", 34.7),
        ("dapo_glm4.5_air", 106.9),
        ("dapo_qwen2.5_7b", 7.6),
        ("dapo_qwen2.5_32b", 32.8),
        ("dapo_qwen3_30b_a3b", 30.5),
    ],
)
def test_a_recipes_model_has_its_published_size(job_of, recipe, billions):
    assert round(parameter_count(job_of(recipe).actor) / 1e9, 1) == billions


@pytest.mark.parametrize("recipe", RECIPE_RANKS)
def test_a_recipe_fits_by_the_formulas(job_of, recipe):
    job = job_of(recipe)
    check_policy(job.config, job.ranks)
    fit.check_layout(job.actor, job.config.actor)
    assert budget_on(job).fits and budget_on(job).trainer_peak < 65 * GIB


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPE_RANKS)
def test_a_recipe_fits_with_5_gib_to_spare_in_a_dry_run(job_of, recipe, record_property):
    estimate = budget_on(job_of(recipe))
    (budget,) = confirmed([estimate])
    record_property("trainer_gib", budget.trainer_peak / GIB)
    record_property("estimate_gib", estimate.trainer_peak / GIB)
    record_property("pinned_over_needed", budget.pinned / estimate.pinned)
    assert budget.fits and budget.trainer_peak < 75 * GIB
    assert estimate.trainer_peak == pytest.approx(budget.trainer_peak, rel=0.1)
    assert budget.pinned == pytest.approx(estimate.pinned, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPE_RANKS)
def test_a_recipe_has_one_of_the_plans_fastest_layouts(job_of, recipe):
    job = job_of(recipe)
    (own,) = layouts.fitting_plans(job, layouts.KEYS, 80 * GIB, 8)
    assert own.step_seconds < 1.03 * layouts.fitting_plans(job, [], 80 * GIB, 8)[0].step_seconds


def test_the_engine_gets_what_the_trainer_leaves(job_of):
    def share(*keys):
        job = job_of("dapo_qwen2.5_7b", "actor.recompute=true", *keys)
        stages = trainer_memory.estimated(job)
        resident = max(stage.resident for stage in stages) / GIB
        peak = max(stage.peak for stage in stages) / GIB
        return 80 * engine_share(job, stages, 80 * GIB).fraction, resident, peak

    assert share()[0] == 64
    gib, resident, _ = share("actor.offload=false")
    assert gib == pytest.approx(75 - resident)
    gib, _, peak = share(*KEEP_KV)
    assert 72 < gib + peak < 75
    assert share(*KEEP_KV, "actor.optimizer_offload=true")[0] > gib + 10


def test_glm_has_a_cache_under_keep_kv(job_of):
    """Its weights alone take more than the 30% of a GPU that a fixed share would give."""
    budget = budget_on(job_of("dapo_glm4.5_air", *KEEP_KV, "actor.recompute=true"))
    assert budget.job.engine_sizes.weights > 0.3 * 80 * GIB
    assert budget.fits and budget.cache > 5 * GIB


def test_each_plan_fits_and_its_keys_give_a_valid_job(job_of):
    job = job_of("dapo_qwen3_30b_a3b", ranks=16)
    plans = layouts.fitting_plans(job, [], 80 * GIB, 8)
    assert [p.step_seconds for p in plans] == sorted(p.step_seconds for p in plans)
    assert len({p.budget.job.config.actor.layout for p in plans}) == len(plans) > 20
    for each in plans[::20]:
        keys = [f"{key}={json.dumps(value)}" for key, value in each.keys.items()]
        again = job_of("dapo_qwen3_30b_a3b", *keys, ranks=16)
        check_policy(again.config, 16)
        assert budget_on(again).fits and budget_on(again).cache == each.budget.cache


def test_the_fastest_plan_pays_only_for_the_memory_that_it_lacks(job_of):
    def fastest(recipe, ranks, gib, *keys):
        return layouts.fitting_plans(job_of(recipe, *keys, ranks=ranks), [], gib * GIB, 8)[0]

    roomy = fastest("dapo_qwen3_0.6b", 8, 80)
    assert roomy.budget.job.dp_size == 8 and not roomy.keys["actor.recompute"]
    one_update = fastest("dapo_qwen3_0.6b", 8, 80, "actor.mini_batch_size=null")
    assert not one_update.keys["actor.optimizer_offload"]
    assert fastest("dapo_qwen3_0.6b", 8, 16).step_seconds > roomy.step_seconds
    assert fastest("dapo_qwen3_30b_a3b", 8, 64).keys["actor.optimizer_offload"]


def test_delta_nets_get_context_parallel_wherever_attention_does(job_of):
    plans = layouts.fitting_plans(job_of("dapo_qwen3.5_2b", ranks=16), [], 80 * GIB, 8)
    assert {plan.keys["actor.context_parallel"] for plan in plans} == {1, 2, 4, 8}


def test_keys_on_the_command_line_stay(job_of):
    keys = ["actor_rollout_ref.actor.megatron.tensor_model_parallel_size=4", "actor.recompute=true"]
    plans = layouts.fitting_plans(job_of("dapo_qwen2.5_7b", *keys), named_keys(keys), 80 * GIB, 8)
    kept = {(p.keys["actor.tensor_parallel"], p.keys["actor.recompute"]) for p in plans}
    assert kept == {(4, True)} and len(plans) > 1


@pytest.mark.parametrize(
    ("keys", "ranks", "message"),
    [
        ([], 1, "no layout fits 32.8B parameters .* 1 GPUs of 80 GiB. Try more --ranks"),
        (["actor.tensor_parallel=3"], 24, "actor.tensor_parallel=3 does not fit this model's"),
        (["actor.pipeline_parallel=3"], 8, "does not divide the number of ranks, 8"),
        (["actor.expert_parallel=2"], 8, "needs a model with experts"),
    ],
)
def test_what_cannot_be_planned_is_named(tmp_path, keys, ranks, message):
    folder = write_config("Qwen/Qwen2.5-32B", tmp_path)
    config = load_config("dapo_qwen2.5_32b", [f"model.path={folder}", *keys])
    with pytest.raises(UserError, match=message):
        plan.run(config, named_keys(keys), plan.Cluster(ranks, 80, 8), as_json=False)


def test_a_layout_that_its_dry_run_refutes_is_left_out(model_folder, monkeypatch, capsys):
    def overflowing_without_tp(budgets):
        for budget in budgets:
            if budget.job.config.actor.tensor_parallel == 1:
                budget.stages[0] = budget.stages[0]._replace(working=80 * GIB)
        return budgets

    monkeypatch.setattr(plan, "confirmed", overflowing_without_tp)
    config = load_config(None, [f"model.path={model_folder('qwen3')}"])
    plan.run(config, [], plan.Cluster(2, 80, 2), as_json=False)
    output = capsys.readouterr().out
    assert "1. actor.tensor_parallel=2 " in output and "\n2. " not in output
    assert "modelled" in output and "dry run" in output


@pytest.mark.slow
def test_the_command_needs_only_a_config_and_prints_json(tmp_path):
    write_config("Qwen/Qwen3-0.6B", tmp_path)
    arguments = f"plan model.path={tmp_path} --ranks 2 --gpu-memory 24 --json".split()
    command = [sys.executable, "-m", "megarl", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
    plans = json.loads(done.stdout)
    assert list(plans[0]) == ["keys", "trainer_gib", "host_gib", "kv_cache_gib", "step_s"]
    assert all(0 < each["trainer_gib"] < 19 and each["kv_cache_gib"] > 0 for each in plans)


def test_a_judge_takes_its_room_from_the_engine_and_leaves_it_for_the_update(job_of, tmp_path):
    judge = f"reward.judge={write_config('Qwen/Qwen2.5-7B', tmp_path)}"
    alone = budget_on(job_of("dapo_qwen3_0.6b"))
    judged = budget_on(job_of("dapo_qwen3_0.6b", judge))
    assert judged.judges.weights == pytest.approx(2 * 7.6e9, rel=0.01)
    assert alone.cache - judged.cache == pytest.approx(judged.judges.weights + (8 + 4) * GIB)
    assert judged.pinned - alone.pinned == 2 * judged.judges.weights

    def update(budget):
        return sum(budget.phases(budget.stages[0])["update"].values())

    assert update(judged) - update(alone) == pytest.approx(2 * GIB)
    awake = budget_on(job_of("dapo_qwen3_0.6b", judge, *KEEP_KV))
    assert awake.fits and update(awake) == pytest.approx(80 * GIB)
    # Its 28 heads allow 4 of a replica's 8 GPUs.
    split = budget_on(job_of("dapo_qwen3_0.6b", judge, "rollout.tensor_parallel=8"))
    assert split.judges.weights == judged.judges.weights / 4


def test_the_plan_widens_the_engine_for_a_judge_that_no_one_gpu_holds(job_of, tmp_path):
    judge = f"reward.judge={write_config('Qwen/Qwen2.5-32B', tmp_path)}"
    job = job_of("dapo_qwen3_0.6b", judge)
    assert not budget_on(job).fits
    fixed = [key for key in layouts.KEYS if key != "rollout.tensor_parallel"]
    (best,) = layouts.fitting_plans(job, fixed, 80 * GIB, ranks_per_node=8)
    assert best.keys["rollout.tensor_parallel"] > 1
    report = plan._report(job, [best], [], plan.Cluster(8, 80, 8))
    assert f"reward.judge takes {sum(best.budget.judges) / GIB:.1f} GiB of a GPU" in report
