"""Tests that hold for many families. A class that inherits some runs them all on one engine."""

import itertools
from typing import ClassVar

import pytest
import torch

from megarl.rollout.replica import Request
from tests.h100 import plain, remote
from tests.support.families import SETTINGS, write_family

TEMPERATURE = 0.8
# The first two share cache blocks, and the last takes several chunks of prefill.
PROMPTS = [list(range(3, 40)), list(range(3, 40)), list(range(20, 91))]
NEW_TOKENS = 10
HALF_WAY = 7  # steps, after which each answer has begun and none has ended

_numbers = itertools.count()


def requests(prompts=PROMPTS, new_tokens=NEW_TOKENS, **options):
    """Return requests with ids of their own, which share no cache with earlier ones."""
    number = next(_numbers)
    return [
        Request(f"{number}-{seed}", prompt, new_tokens, TEMPERATURE, (), seed, number, **options)
        for seed, prompt in enumerate(prompts)
    ]


class OnOneEngine:
    """Starts an engine for a small model of `family`, and writes two versions of its weights."""

    family: str
    changes: ClassVar[dict] = {}  # of the family's config
    keys: ClassVar[list] = []
    ranks = 1
    # Rounding gives up to half of these, and a single stale tensor exceeds them.
    mean_gap = 0.03
    largest_gap = 0.1

    def write(self, folder):
        changes = {"num_hidden_layers": 2}
        if "layer_types" in SETTINGS[self.family]:
            changes["layer_types"] = SETTINGS[self.family]["layer_types"][:2]
        return write_family(folder, self.family, **changes | self.changes)

    @pytest.fixture(scope="class")
    def folders(self, tmp_path_factory):
        first = self.write(tmp_path_factory.mktemp(self.family))
        return first, plain.write_changed(first, first.with_suffix(".new"), plain.retrained)

    @pytest.fixture(scope="class")
    def models(self, folders):
        return [plain.plain_model(folder) for folder in folders]

    @pytest.fixture(scope="class")
    def engine(self, h100s, folders):
        engine = remote.RemoteEngine(h100s(self.ranks), folders[0], self.keys)
        yield engine
        engine.sleep()  # as it is at the end of a run
        engine.close()

    def agrees(self, gaps):
        print(f"{len(gaps)} log-probs, off by {gaps.mean():.4f} and at most {gaps.max():.4f}")
        return gaps.mean() < self.mean_gap and gaps.max() < self.largest_gap


class Reloads(OnOneEngine):
    backends: ClassVar[set] = {"FLASH_ATTN"}

    def test_vllm_takes_its_gpu_branch(self, engine):
        expected = "vllm.v1.worker.gpu.model_runner", "AsyncScheduler", self.backends
        assert engine.run(remote.parts) == [expected] * self.ranks

    def test_log_probs_after_sleep_and_reload(self, engine, folders, models):
        """The first rollout is stopped half way, as a partial one is."""
        addresses = engine.run(remote.addresses)
        assert engine.sleep_and_load(folders[0]) == []
        stopped = engine.ask(requests())
        engine.decode(HALF_WAY)
        assert all(0 < len(answer.tokens) < NEW_TOKENS for answer in stopped)
        assert self.agrees(plain.gaps(models[0], stopped))
        engine.abort([answer.request.id for answer in stopped])
        engine.clear_cache()

        assert engine.sleep_and_load(folders[1]) == []
        answers = engine.sample(requests())
        assert [len(answer.tokens) for answer in answers] == [NEW_TOKENS] * len(PROMPTS)
        assert self.agrees(plain.gaps(models[1], answers))
        assert engine.run(remote.addresses) == addresses

    def test_requests_are_kept_over_a_reload(self, engine, folders, models):
        """If the drain had left a token in flight, it would count as one of the new weights'."""
        engine.sleep_and_load(folders[0])
        answers = engine.ask(requests())
        engine.decode(HALF_WAY)
        old_tokens = [len(answer.tokens) for answer in answers]
        engine.load(folders[1])
        engine.decode()
        pairs = zip(answers, old_tokens, strict=True)
        assert self.agrees(torch.cat([plain.gaps_over_a_reload(*models, *pair) for pair in pairs]))


class Routes(OnOneEngine):
    keys: ClassVar[list] = ["actor.routing_replay=true"]
    # A token that rounding has sent to other experts changes the keys that later tokens attend to.
    largest_gap = 0.2

    def test_routes_are_those_of_transformers(self, engine, folders, models):
        """They are read after a drain and at the end, and the second prompt's are cached."""
        engine.sleep_and_load(folders[0])
        answers = engine.ask(requests())
        for steps in (HALF_WAY, 1000):
            engine.decode(steps)
            for answer in answers:  # rounding changes a few, and chance would over 0.8
                assert plain.share_of_other_routes(models[0], answer) < 0.1
        assert answers[1].cached_tokens
