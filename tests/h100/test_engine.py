"""A dense, an expert, a hybrid and a vision family against transformers, and engine TP 2."""

import copy
from dataclasses import replace
from typing import ClassVar

import pytest
import torch

from megarl.config.schema.model import VisionConfig
from megarl.models.files import find_model
from megarl.renderers.chat import Renderer
from megarl.renderers.messages import normalised
from tests.h100 import cases, plain
from tests.support import adapters, vision
from tests.support.seeing import picture

pytestmark = pytest.mark.slow


class TestDense(cases.Reloads):
    family = "qwen3"

    def test_any_one_stale_tensor_would_show(self, engine, folders, models):
        engine.sleep_and_load(folders[1])
        answers = engine.sample(cases.requests())
        for name, stale in models[0].named_parameters():
            model = copy.deepcopy(models[1])
            model.get_parameter(name).copy_(stale)
            assert not self.agrees(plain.gaps(model, answers)), name

    def test_weights_are_lost_in_sleep(self, engine, folders):
        engine.sleep_and_load(folders[0])
        engine.sleep()
        engine.wake("weights")
        engine.wake("kv_cache")
        assert engine.run(names_of_usable_weights) == [[]]

    def test_a_merged_adapter(self, engine, folders, tmp_path):
        base, adapted = adapters.base_and_adapted(folders[0], tmp_path, size=0.05)
        engine.sleep_and_load(folders[0], adapter=tmp_path)
        answers = engine.sample(cases.requests())
        assert self.agrees(plain.gaps(adapted, answers))
        assert not self.agrees(plain.gaps(base, answers))

    def test_a_prompt_is_taken_from_the_cache(self, engine, folders, models):
        engine.sleep_and_load(folders[0])
        first, second, _ = cases.requests()
        answers = engine.sample([first]) + engine.sample([second])
        assert [answer.cached_tokens for answer in answers] == [0, 32]
        assert self.agrees(plain.gaps(models[0], answers))


def names_of_usable_weights(engine):
    (weights,) = engine.vllm.apply_model(lambda model: dict(model.named_parameters()))
    return [name for name, weight in weights.items() if weight.isfinite().any()]


class TestExperts(cases.Routes, cases.Reloads):
    family = "qwen3_moe"
    changes: ClassVar[dict] = {"moe_intermediate_size": 32, "norm_topk_prob": True}


class TestExpertsOnTwoRanks(TestExperts):
    ranks = 2


class TestHybrid(cases.Reloads):
    family = "qwen3_5_text"
    changes: ClassVar[dict] = {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
    }
    backends: ClassVar[set] = {"FLASH_ATTN", "GDN_ATTN"}


class TestImages(cases.OnOneEngine):
    family = "qwen3_vl"
    # The first has two images, in different chunks of prefill. The others differ only in pixels.
    prompts: ClassVar[list] = [
        ("a ", picture(0, 45, 14), " and ", picture(3, 9, 9), "?"),
        (picture(1, 20, 37), "what?"),
        (picture(2, 20, 37), "what?"),
    ]

    def write(self, folder):
        return vision.write_vision_model(folder, self.family, **self.changes)

    def _requests(self, folder):
        renderer = Renderer(find_model(str(folder)).with_tower(VisionConfig()))
        for request, parts in zip(cases.requests(new_tokens=6), self.prompts, strict=True):
            messages = normalised([{"role": "user", "content": list(parts)}])
            (text,) = renderer.encode([renderer.prompt(messages)])
            tokens, images = renderer.with_images(text, messages)
            yield replace(request, tokens=tokens, images=tuple(images))

    @torch.no_grad()
    def test_log_probs_after_sleep_and_reload(self, engine, folders):
        """The second version sees the same images, whose features must not be the first's."""
        for folder in folders:
            assert engine.sleep_and_load(folder) == []
            answers = engine.sample(list(self._requests(folder)))
            reference = vision.Plain(folder)
            adapters.bfloat16_values(reference.model)
            gaps = []
            for answer, parts in zip(answers, self.prompts, strict=True):
                sampled = [0] * len(answer.request.tokens) + [1] * len(answer.tokens)
                pictures = [part for part in parts if not isinstance(part, str)]
                theirs = reference.log_probs(answer.sequence, sampled, pictures, cases.TEMPERATURE)
                gaps.append((theirs - torch.tensor(answer.logprobs)).abs())
            assert self.agrees(torch.cat(gaps))
