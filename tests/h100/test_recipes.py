"""vLLM's CUDA platform accepts the engine's arguments for each GPU recipe, at its full size."""

import pytest
import torch

from megarl.config import load_config
from megarl.models.spec import ModelSpec
from megarl.rollout.arguments import engine_arguments
from megarl.rollout.scheduler import training_rules
from tests.support.published import RECIPE_RANKS, write_config

pytestmark = pytest.mark.slow


def vllm_settings(world, recipe, folder):
    """Build vLLM's config for two launches of a recipe, and return what it has settled on."""
    from vllm import EngineArgs
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as delta_net
    from vllm.usage.usage_lib import UsageContext

    from megarl.compat import vllm_models
    from megarl.rollout import engine_model
    from tests.support.pretend_h100.platform import with_compilation

    config = load_config(recipe)
    rollout = config.rollout
    spec = ModelSpec.read(write_config(config.model.path, folder))
    arguments = engine_arguments(
        spec,
        rollout,
        torch.bfloat16,
        max_length=config.data.max_prompt_length + rollout.max_response_length,
        requests=training_rules(config.data.batch_size, rollout.partial).in_flight * rollout.n,
        sleeps=True,
        replicas=RECIPE_RANKS[recipe] // rollout.tensor_parallel,
        replays_routes=config.actor.routing_replay,
    )

    def launch():
        with engine_model.config_folder(spec) as path:
            parsed = EngineArgs(**arguments | {"model": path, "load_format": "dummy"})
            return parsed.create_engine_config(UsageContext.LLM_CLASS)

    with with_compilation(), vllm_models.prepared(engine_model.architecture(spec)):
        built = launch()
        again = launch()
    compilation = built.compilation_config
    sequences = built.scheduler_config.max_num_seqs
    prefill = delta_net._resolve_gdn_prefill_backend(built)[1] if spec.has_state else None
    return {
        "has the newer runner": built.use_v2_model_runner,
        "schedules ahead": built.scheduler_config.async_scheduling,
        "caches prefixes": built.cache_config.enable_prefix_caching,
        "has both kinds of graph": compilation.cudagraph_mode.name == "FULL_AND_PIECEWISE",
        "has a graph for a full batch": compilation.max_cudagraph_capture_size >= sequences,
        "needs no nvcc": not compilation.pass_config.fuse_allreduce_rms and prefill != "flashinfer",
        "finds its compile cache again": built.compute_hash() == again.compute_hash(),
    }


@pytest.mark.parametrize("recipe", RECIPE_RANKS)
def test_vllm_accepts_a_recipe(h100s, tmp_path, recipe):
    (settings,) = h100s(1).run(vllm_settings, recipe, tmp_path)
    assert [name for name, holds in settings.items() if not holds] == []
