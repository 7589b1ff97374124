"""Agents on the real endpoint, with a scripted engine."""

import gc
import json
import tracemalloc
from dataclasses import replace

import pytest

from megarl.envs.agent.history import History
from megarl.renderers.observations import ObservationEncoder
from megarl.rollout.runner import EpisodeRunner
from megarl.types import Episode
from megarl.utils.errors import UserError
from tests.support import agents
from tests.support.playing import episodes_of
from tests.unit import test_episodes
from tests.unit.test_episodes import assistant, user

CALL = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
renderer = test_episodes.renderer
stage = test_episodes.stage


def task_of(stage, *habits, **keys):
    rows = [{"habit": habit} for habit in habits]
    return stage.task(rows, agent=f"{agents.__file__}:by_habit", **{"n": 1} | keys)


def test_a_limit_cuts_an_agent_off_and_is_no_failure(stage):
    stage.says = lambda prompt: "x" * 99 if "ramble" in prompt else "ok"
    habits = ["loses", "never_ends", "retries", "waits_and_retries", "parses", "gives_up", "brief"]
    task = task_of(stage, *habits, max_turns=3, max_response_length=30, tool_timeout_s=1)
    runner = stage.play(task)
    seen = [(e.finish, e.score.value, e.score.is_cut, e.turns) for e in episodes_of(runner)]
    assert seen == [
        ("stop", -1, False, 1),
        *[("turns", None, True, 3)] * 3,
        ("length", None, True, 1),
        ("turns", -2, False, 3),
        ("length", 1, False, 1),
    ]
    assert runner.counts["tools/failures"] == 0


@pytest.mark.parametrize(("length", "sampled"), [(99, 40), (3, 32)])
def test_calls_side_by_side_share_the_episodes_tokens(stage, length, sampled):
    stage.says = lambda prompt: "x" * length
    (episode,) = episodes_of(stage.play(task_of(stage, "fans_out", max_response_length=40)))
    assert episode.sampled == sampled and episode.score.failure is None


def test_calls_side_by_side_share_a_steps_budget_and_all_decode_at_once(stage):
    stage.says = lambda prompt: "x" * 99
    task = task_of(stage, "fans_out", max_response_length=80)
    runner = EpisodeRunner([task], budget_steps=2)
    runner.begin(0, {"default": 1})
    runner.start(0, capped=True)
    requests = []
    while len(requests) < 8:
        runner.collect(0.01)
        cancelled = runner.take_cancelled()
        requests = [r for r in requests + runner.turns.take_requests() if r.id not in cancelled]
    assert sum(request.max_tokens for request in requests) == 40


def test_a_request_that_ends_with_an_assistants_message_gets_a_new_turn(stage):
    (episode,) = episodes_of(stage.play(task_of(stage, "ends_with_assistant")))
    turn = "<|im_start|>assistant\n{}<|im_end|>\n"
    expected = turn.format("mine") + turn.format("ok") * 2
    (sequence,) = episode.sequences
    assert stage.renderer.decode(sequence.tokens, False).endswith(expected.rstrip())


def test_without_parallel_tool_calls_a_reply_has_one(stage):
    stage.says = lambda prompt: CALL * 2
    (episode,) = episodes_of(stage.play(task_of(stage, "counts_calls", max_response_length=999)))
    assert episode.score.extras == {"parallel": 2, "single": 1}


def test_a_reward_sees_each_message_of_an_agent_once(stage, tmp_path):
    file = tmp_path / "seen"

    def record(prompts, completions, **_):
        file.write_text(json.dumps([prompts[0], completions[0]]))
        return [1.0]

    stage.play(task_of(stage, "branches", reward=record))
    reply = assistant("ok")
    turns = [reply, user("left"), reply, user("right"), reply]
    assert json.loads(file.read_text()) == [[user("hello")], turns]


def test_validation_that_waits_for_carried_agents_fails_aloud(stage):
    stage.says = lambda prompt: "x" * 99
    task = task_of(stage, "holds_the_sandbox", tool_timeout_s=0.5)
    training = EpisodeRunner([task])
    stage.roll_out(training, [0], steps=3)
    with pytest.raises(UserError, match="1 episodes that partial rollout carries"):
        stage.play(replace(task))


def test_an_agents_history_grows_linearly(renderer):
    encoder = ObservationEncoder(renderer)

    def memory_after(turns):
        history = History(encoder)
        messages = []
        tracemalloc.start()
        for number in range(turns):
            messages = json.loads(json.dumps([*messages, user(f"{number} " + "u" * 30)]))
            turn = Episode.from_prompt(*history.context(messages, None))
            turn.sequence.extend([70] * 50 + [renderer.stop_ids[0]], [-1.0] * 51, 0)
            history.add(messages, None, assistant("a"), turn)
            messages = [*messages, assistant("a")]
        gc.collect()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(history.sequences) == 1
        return size

    memory_after(2)  # fills the template's caches
    assert memory_after(100) < 1.5 * 2**20
