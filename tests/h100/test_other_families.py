"""The other kinds of family on the pretend H100, and rarer states of the engine."""

from typing import ClassVar

import pytest

from tests.h100 import cases, plain, test_engine
from tests.support.families import write_family
from tests.support.worlds import Ranks

pytestmark = pytest.mark.slow


class TestLatentAttention(cases.Routes, cases.Reloads):
    family = "deepseek_v3"
    backends: ClassVar[set] = {"FLASH_ATTN_MLA"}


class TestKimi(TestLatentAttention):
    family = "kimi_k2"


class TestGlmFlash(TestLatentAttention):
    family = "glm4_moe_lite"


class TestQwen3Next(cases.Routes, cases.Reloads):
    family = "qwen3_next"
    changes = test_engine.TestHybrid.changes | {"linear_num_key_heads": 2}
    backends: ClassVar[set] = {"FLASH_ATTN", "GDN_ATTN"}


class TestSinksAndWindows(cases.Routes, cases.Reloads):
    family = "gpt_oss"


class TestSharedExperts(cases.Routes, cases.Reloads):
    family = "glm4_moe"
    changes: ClassVar[dict] = {"num_hidden_layers": 3}  # the first is dense


class TestSharedExpertsOnTwoRanks(TestSharedExperts):
    ranks = 2


class TestSinksOnTwoRanks(TestSinksAndWindows):
    ranks = 2


class TestHybridExpertsOnTwoRanks(cases.Routes, cases.Reloads):
    family = "qwen3_5_moe_text"
    changes: ClassVar[dict] = {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
    backends: ClassVar[set] = {"FLASH_ATTN", "GDN_ATTN"}
    ranks = 2


class TestGemma(cases.Reloads):
    family = "gemma3_text"


class TestGemma4(cases.Reloads):
    """vLLM takes FlashAttention 4 for heads of two sizes. The stand-in serves for that too."""

    family = "gemma4"
    keys: ClassVar[list] = ["rollout.engine_kwargs.attention_backend=FLASH_ATTN"]

    def write(self, folder):
        return write_family(folder, self.family)  # with all layers, so that the last two borrow


class TestGemma4OnTriton(TestGemma4):
    """This is vLLM's choice where FlashAttention 4 is missing. Each test takes minutes."""

    keys: ClassVar[list] = []
    backends: ClassVar[set] = {"TRITON_ATTN"}
    test_requests_are_kept_over_a_reload = None


class TestGemma4Experts(cases.Routes, cases.Reloads):
    family = "gemma4_text"
    changes: ClassVar[dict] = {
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "global_head_dim": 256,
    }
    keys: ClassVar[list] = [*cases.Routes.keys, *TestGemma4.keys]


class TestOlmo(cases.Reloads):
    family = "olmo2"


class TestGranite(cases.Reloads):
    family = "granite"


class TestPhi(cases.Reloads):
    family = "phi3"


class TestTiledImages(test_engine.TestImages):
    family = "smolvlm"


class TestWindowedImages(test_engine.TestImages):
    family = "qwen2_5_vl"


class TestImagesWithExperts(test_engine.TestImages):
    family = "qwen3_vl_moe"
    largest_gap = cases.Routes.largest_gap


class TestHybridImages(test_engine.TestImages):
    family = "qwen3_5"
    # Larger heads take minutes in Triton's interpreter.
    changes = test_engine.TestHybrid.changes | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
    }


class TestUnderDynamo(cases.Reloads):
    """The traced graph must go on reading the weights, and not a copy of them."""

    family = "qwen3"
    keys: ClassVar[list] = ["rollout.engine_kwargs.compilation_config.backend=eager"]

    @pytest.fixture(scope="class")
    def h100s(self, tmp_path_factory):
        """Dynamo is off in the other worlds."""
        ranks = Ranks(1, pretend_h100=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TORCHDYNAMO_DISABLE", "0")
            patch.setenv("VLLM_CACHE_ROOT", str(tmp_path_factory.mktemp("vllm")))
            yield lambda _: ranks
        ranks.close()

    def test_the_model_has_been_traced(self, engine):
        assert engine.run(traced_graphs) == [1]


def traced_graphs(engine):
    from vllm.compilation.counter import compilation_counter

    return compilation_counter.num_graphs_seen


class TestPreemption(cases.OnOneEngine):
    """The cache holds any one request, but not all of them to their ends."""

    family = "mixtral"
    keys: ClassVar[list] = [*cases.Routes.keys, "rollout.kv_cache_gb=0.000184"]  # 12 blocks

    def test_log_probs_and_routes_of_requests_that_are_prefilled_again(
        self, engine, folders, models
    ):
        engine.sleep_and_load(folders[0])
        prompts = [list(range(first, first + 30)) for first in (3, 20, 40, 60)]
        answers = engine.ask(cases.requests(prompts))
        engine.decode(cases.HALF_WAY)
        assert any(engine.run(preemptions)[0])
        for _ in range(2):  # while some wait for room, and at the end
            assert self.agrees(plain.gaps(models[0], answers))
            assert max(plain.share_of_other_routes(models[0], answer) for answer in answers) < 0.1
            engine.decode()


def preemptions(engine):
    requests = engine.vllm.engine_core.engine_core.scheduler.requests
    return [request.num_preemptions for request in requests.values()]
