"""What each kind of environment makes of an episode: its tokens, its end and its score."""

import json
import textwrap
from dataclasses import replace

import pytest

from megarl.checkpoint.episodes import read_groups, write_groups
from megarl.config import load_config
from megarl.data.store import Row
from megarl.envs.base import Environment
from megarl.envs.fingerprint import code_fingerprint
from megarl.envs.registry import register_environment
from megarl.rollout.runner import EpisodeRunner
from megarl.rollout.scheduler import State
from megarl.rollout.scores import own_words, response_text
from megarl.tasks.math import compute_score
from megarl.types import NOT_SAMPLED, Episode, Score
from megarl.utils.errors import UserError
from tests.support.playing import Stage, episodes_of
from tests.support.rigged import renderer_of


@pytest.fixture(scope="module")
def renderer(tmp_path_factory):
    return renderer_of(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def stage(renderer):
    stage = Stage(renderer)
    yield stage
    stage.close()


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def scores_of(runner):
    return [episode.score for episode in episodes_of(runner)]


def make_game():
    """A local class is pickled by value, so a worker need not import this file."""

    class Game:
        def reset(self, row):
            self.row = row
            self.turn = 0
            if row.get("raises") == 0:
                raise KeyError("planted in reset")
            return [{"role": "user", "content": row.get("ask", "guess")}]

        def step(self, message):
            self.turn += 1
            if self.row.get("raises") == self.turn:
                raise KeyError("planted in step")
            if "returns" in self.row:
                return self.row["returns"]
            reply = {"role": "user", "content": self.row.get("reply", "no")}
            done = self.turn == self.row.get("turns")
            return {"messages": [reply], "reward": -0.25, "done": done, "acc": done}

    return Game


# Scores.


def test_a_class_has_a_score_only_if_it_was_done_or_answered_every_turn(stage):
    stage.says = lambda prompt: "x" * 99 if "ramble" in prompt and "no" in prompt else "ok"
    rows = [
        {"turns": 2},
        {"turns": 9},
        {"ask": "ramble"},
        {"reply": "y" * 99},
        {"raises": 2},
        {"raises": 0},
    ]
    limits = {"max_turns": 3, "max_response_length": 20, "max_observation_length": 40}
    runner = stage.play(stage.task(rows, environment=make_game(), n=1, **limits))
    seen = [(e.finish, e.score.value, e.score.is_cut, e.score.so_far) for e in episodes_of(runner)]
    assert seen == [
        ("stop", -0.5, False, 0),
        ("turns", -0.75, False, 0),
        ("length", None, True, -0.25),
        ("observation", None, True, -0.25),
        ("failure", None, False, -0.25),
        ("failure", None, False, 0),
    ]
    done, unsolved, *_, in_step, in_reset = episodes_of(runner)
    assert (done.score.passed, unsolved.score.passed) == (True, False)
    assert "planted in step" in in_step.score.failure and in_reset.sampled == 0
    assert runner.counts["tools/failures"] == 2 and sorted(runner.scores) == [-0.75] * 3 + [-0.5]
    assert [group.data for group in runner.groups.values()] == rows


def test_a_reward_scores_a_cut_answer_but_not_a_failed_episode(stage):
    def reply(messages, extra_info):
        if messages[0]["content"] == "crash":
            raise KeyError("planted")

    def length(completions, **_):
        return [-len(completion[-1]["content"]) for completion in completions]

    stage.says = lambda prompt: "x" * 99 if "ramble" in prompt else "ok"
    rows = [{"prompt": [user(text)]} for text in ("hi", "ramble", "crash")]
    task = stage.task(rows, environment=reply, reward=length, n=1, max_response_length=9)
    answered, cut, failed = scores_of(stage.play(task))
    assert (answered.value, cut.value, cut.is_cut) == (-2, -9, False)
    assert failed.value is None and "planted" in failed.failure


def test_a_class_that_always_fails_late_ends_the_run(stage):
    task = stage.task([{"raises": 4}] * 2, environment=make_game(), prefix="tasks.game.")
    with pytest.raises(UserError, match=r"(?s)tasks\.game\.rollout\.max_tool_fail.*planted"):
        stage.play(task)


@pytest.mark.parametrize(
    ("returns", "named"),
    [
        ({"observation": "no", "reward": 0, "terminated": False}, "'observation'.*'terminated'"),
        ({"messages": [], "reward": 1, "truncated": True}, "'truncated' in place of 'done'"),
    ],
)
def test_gyms_keys_are_refused_by_name(stage, returns, named):
    with pytest.raises(UserError, match=named):
        stage.play(stage.task([{"returns": returns}], environment=make_game()))


def test_a_run_in_which_no_reply_fits_ends_with_the_key(stage):
    task = stage.task([{"reply": "y" * 30}] * 2, environment=make_game(), max_observation_length=40)
    with pytest.raises(UserError, match=r"rollout\.max_observation_length=40"):
        stage.play(task)


def test_a_reward_sees_the_whole_conversation_of_a_class(stage, tmp_path):
    file = tmp_path / "seen"

    def record(prompts, completions, **_):
        file.write_text(json.dumps([prompts[0], completions[0]]))
        return [1.0] * len(prompts)

    runner = stage.play(stage.task([{"turns": 2}], environment=make_game(), reward=record))
    assert [score.value for score in scores_of(runner)] == [0.5, 0.5]
    turns = [assistant("ok"), user("no"), assistant("ok")]
    assert json.loads(file.read_text()) == [[user("guess")], turns]


def test_a_rows_template_arguments_hold_for_every_turn(stage):
    stage.says = lambda prompt: "<hm>ok"
    row = {"turns": 3, "chat_template_kwargs": {"opening": "<hm>"}}
    (episode,) = episodes_of(stage.play(stage.task([row], environment=make_game(), n=1)))
    sequence = episode.sequence
    before_turns = [sequence.tokens[start - 4 : start] for start, _ in sequence.turn_spans]
    assert [stage.renderer.decode(tokens) for tokens in before_turns] == ["<hm>"] * 3


@pytest.mark.parametrize(
    ("opening", "texts", "score"),
    [
        ("", ["No idea.", r"Say \boxed{12}.", "No."], 0),
        ("", ["It is 12.", r"Use \boxed{}.", "Fine."], 1),
        ("", [r"<think>\boxed{3}?</think>It is 12.<|im_end|>"], 1),
        ("<think>\n", [r"Perhaps \boxed{12}, or"], 0),
        ("<think>\n", [r"Not \boxed{3}.</think>12"], 1),
        ("<think>\n\n</think>\n\n", ["12"], 1),
    ],
)
def test_the_math_reward_reads_only_the_models_answers(renderer, opening, texts, score):
    """The texts are the model's turns and the environment's replies, in alternation."""
    row = Row(0, [user("?")], "12", "", {}, "")
    episode = Episode.from_prompt(renderer.encode([renderer.prompt(row.messages) + opening])[0])
    for number, tokens in enumerate(renderer.encode(texts)):
        episode.sequence.extend(tokens, [0.0] * len(tokens), NOT_SAMPLED if number % 2 else 0)
    assert compute_score(None, own_words(row, episode, renderer), "12") == score
    assert response_text(episode, renderer) == "".join(texts).removesuffix("<|im_end|>")


# Tasks and kinds.


class Echo(Environment):
    """A kind from outside the package. It repeats the model's first turn back to it."""

    gives_reward = True

    async def play(self, play):
        await play.turn()
        turn = play.raw_turn()
        play.observe(turn, [user(turn["content"])])
        await play.turn()
        play.episode.final_reward = float(play.raw_turn() == turn)


def test_a_new_kind_of_environment_takes_one_class_and_one_registration(stage):
    register_environment("echo", Echo)
    assert load_config(None, ["rollout.environment=echo"]).rollout.environment == "echo"
    runner = stage.play(stage.task([{"prompt": "hi"}], environment="echo"))
    for episode in episodes_of(runner):
        assert episode.score == Score(1.0) and episode.turn_rewards == [None, 1.0]
        assert episode.messages == [assistant("ok"), user("ok")]


def test_each_task_has_its_own_rows_limits_and_grading(stage):
    register_environment("echo", Echo)
    stage.says = lambda prompt: "abcdef"
    rows = [{"prompt": "a"}, {"prompt": "b"}]
    short = stage.task(rows, "short", max_response_length=4)
    echo = stage.task(rows[::-1], "echo", environment="echo", max_response_length=99)
    graded = []
    echo.grade = lambda episodes: bool(graded.append([e.score.value for e in episodes]))
    runner = EpisodeRunner([short, echo])
    states = stage.roll_out(runner, range(4))
    assert [states[id] for id in range(4)] == [State.ACCEPTED, State.DROPPED] * 2
    assert runner.state_of(1) is State.DROPPED and graded == [[1, 1], [1, 1]]
    seen = [
        (g.task, g.row, g.data["prompt"], g.episodes[0].sampled) for g in runner.groups.values()
    ]
    assert seen == [
        ("short", 0, "a", 4),
        ("echo", 0, "b", 14),
        ("short", 1, "b", 4),
        ("echo", 1, "a", 14),
    ]


# Stops and resumes.

SAVED_GAME = """
import os, tempfile

class Game:
    def reset(self, row):
        self.folder = tempfile.mkdtemp(dir=row["home"])
        self.turns = 0
        return [{"role": "user", "content": "go"}]

    def step(self, message):
        self.turns += 1
        reward = PRIZE * os.path.isdir(self.folder)
        reply = [{"role": "user", "content": "on"}]
        return {"messages": reply, "reward": reward, "done": self.turns == 2}

    def close(self):
        if not hasattr(self, "is_portable"):
            os.rmdir(self.folder)
"""
PORTABLE = """
    is_portable = True

    def __getstate__(self):
        return vars(self)
"""


def stopped_and_resumed(stage, tmp_path, before, after):
    """Stop a game in its second turn, and finish it under other code. Returns the new runner."""
    file = tmp_path / "game.py"
    rows = [{"home": str(tmp_path)}]
    file.write_text(before)
    runner = EpisodeRunner([stage.task(rows, environment=f"{file}:Game")])
    stage.roll_out(runner, [0], steps=4, lockstep=True)
    runner.prepare_save()
    assert [(e.finish, e.sampled) for e in episodes_of(runner)] == [(None, 4)] * 2
    write_groups(tmp_path, 0, list(runner.groups.values()))
    runner.close()
    stage.close()

    file.write_text(after)
    resumed = EpisodeRunner([stage.task(rows, environment=f"{file}:Game")])
    resumed.groups = {group.id: group for group in read_groups(tmp_path, 0)}
    resumed.resume()
    stage.roll_out(resumed, [0], version=1)
    return resumed


@pytest.mark.parametrize(
    ("methods", "prize", "restarted"), [(PORTABLE, 1, 0), ("", 1, 2), (PORTABLE, 100, 2)]
)
def test_a_resumed_episode_goes_on_only_with_saved_state_and_unedited_code(
    stage, tmp_path, methods, prize, restarted
):
    code = SAVED_GAME + methods
    runner = stopped_and_resumed(stage, tmp_path, code + "PRIZE = 1", code + f"PRIZE = {prize}")
    assert [score.value for score in scores_of(runner)] == [2 * prize] * 2
    assert runner.counts["partial/restarted_episodes"] == restarted
    assert all((0 in e.sequence.versions) != bool(restarted) for e in episodes_of(runner))


def test_a_reward_is_told_the_same_step_after_a_resume(stage, tmp_path):
    def by_step(completions, trainer_state, **_):
        return [trainer_state.global_step] * len(completions)

    task = stage.task([{"prompt": "hi"}], reward=by_step)
    write_groups(tmp_path, 0, list(stage.play(task, version=7).groups.values()))
    resumed = EpisodeRunner([task])
    resumed.groups = {group.id: group for group in read_groups(tmp_path, 0)}
    resumed.resume()
    assert [score.value for score in scores_of(resumed)] == [7, 7]


def test_a_scripts_class_has_a_fingerprint_that_only_an_edit_changes():
    def fingerprint(win, lose, bonus):
        source = f"""
            class Game:
                def step(self, message):
                    return {win} if message in {{"a", "b", "c"}} else {lose} + BONUS
        """
        names = {"__name__": "__main__", "BONUS": bonus}
        exec(textwrap.dedent(source), names)
        return code_fingerprint(names["Game"])

    assert fingerprint(1, 0, 0) == fingerprint(1, 0, 0)
    assert len({fingerprint(1, 0, 0), fingerprint(0, 1, 0), fingerprint(1, 0, 2)}) == 3


def test_a_checkpoint_keeps_an_episode_without_a_score(stage, tmp_path):
    rows = [{"turns": 2}, {"raises": 2}, {"turns": 9}]
    task = stage.task(rows, environment=make_game(), max_response_length=8)
    groups = list(stage.play(task).groups.values())
    write_groups(tmp_path, 0, groups)
    for group in groups:
        group.episodes = [replace(episode, reward=None) for episode in group.episodes]
    assert read_groups(tmp_path, 0) == groups
    assert [group.episodes[0].score.value for group in groups] == [-0.5, None, None]


def test_the_made_up_zeros_of_format_2_do_not_come_back(stage, tmp_path):
    register_environment("echo", Echo)
    last = {"opening": [user("q")], "messages": [assistant("a") | {"is_last_turn": True}]}
    endings = [
        {"finish": "failure", "rewards": [0.0]},
        {"finish": "length", "rewards": [-0.5]},
        {"finish": "turns", "rewards": [-0.5]},
        {"finish": "turns", "rewards": [0.0]} | last,
        {"finish": "turns", "rewards": [-1.0]} | last,
    ]
    common = {"tokens": [5, 6], "logprobs": [0, 0], "versions": [-1, 0], "cache_version": 0}
    samples = [
        common | {"score": {"value": sum(e["rewards"]), "extras": {}, "failure": None}} | e
        for e in endings
    ]
    (tmp_path / "pool").mkdir()
    (tmp_path / "pool" / "part_0.json").write_text(json.dumps([{"id": 0, "samples": samples}]))
    runner = EpisodeRunner([stage.task([{"prompt": "q"}], environment="echo", n=5)])
    runner.groups = {group.id: group for group in read_groups(tmp_path, 0)}
    values = [None, None, -0.5, None, -1.0]
    assert [score.value for score in scores_of(runner)] == values
    runner.resume()
    assert [score.value for score in scores_of(runner)] == values
    assert [score.is_cut for score in scores_of(runner)] == [False, True, False, True, False]
