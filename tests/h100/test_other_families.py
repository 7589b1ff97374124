"""The other kinds of family on the pretend H100, and rarer states of the engine."""

from typing import ClassVar

import pytest

from tests.h100 import cases, test_engine

pytestmark = pytest.mark.slow


class TestLatentAttention(cases.Routes, cases.Reloads):
    family = "deepseek_v3"
    backends: ClassVar[set] = {"FLASH_ATTN_MLA"}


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


class TestHybridImages(test_engine.TestImages):
    family = "qwen3_5"
