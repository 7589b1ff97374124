"""Programs as agents, in real processes on the real endpoint, with a scripted engine."""

import base64
import datetime
import decimal
import io
import itertools
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import venv
from dataclasses import replace

import pytest
from PIL import Image

from megarl.config import load_config, task_configs, to_yaml
from megarl.config.checks import check_keys, ineffective_keys
from megarl.data.store import Row
from megarl.envs.fingerprint import command_fingerprint
from megarl.envs.program import rows, variables
from megarl.rollout.runner import EpisodeRunner
from megarl.rollout.scheduler import State
from megarl.utils.command import Command
from megarl.utils.errors import UserError
from tests.support.playing import episodes_of
from tests.support.runs import ROOT, has_ended, read_lines, wait_until
from tests.unit import test_episodes

KEY = "rollout.agent_command"
PROGRAM = shlex.join([sys.executable, "-S", str(ROOT / "tests" / "support" / "program.py")])
SECRET = "k-41f09a7c55e2"
renderer = test_episodes.renderer
stage = test_episodes.stage


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def task_of(stage, log):
    def make(*columns, **keys):
        records = [{"log": str(log), **each} for each in columns]
        return stage.task(records, **{"agent_command": PROGRAM, "n": 1} | keys)

    return make


def logged(log, kind):
    return [words[1:] for words in read_lines(log) if words[0] == kind] if log.exists() else []


def most_at_once(log):
    changes = [{"start": 1, "end": -1}.get(words[0], 0) for words in read_lines(log)]
    return max(itertools.accumulate(changes))


def assert_nothing_is_left(log):
    assert all(has_ended(pid) for (pid,) in logged(log, "pid"))
    for (port,) in logged(log, "port"):
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))


def test_the_last_line_is_the_reward(stage, task_of):
    lines = ["0.5", "7\n-2\r\n\n", "50%\r1e-1", '{"score": 2, "acc": true, "why": "so"}\n']
    unfit = ["", "1\ndone", '"1"', "NaN", "1e999", '{"reward": 1}', "[1]", "[" * 9999]
    columns = [{"prints": line} for line in lines + unfit] + [{"habit": "has_a_slow_child"}]
    task = task_of(*columns, max_programs=2, max_tool_failure_rate=1)
    scores = [episode.score for episode in episodes_of(stage.play(task))]
    assert [score.value for score in scores] == [0.5, -2, 0.1, 2, *[None] * len(unfit), 1]
    assert scores[3].extras == {"acc": 1}
    assert all("last line is no reward" in score.failure for score in scores[4:-1])


def test_a_program_that_fails_is_counted_and_leaves_nothing(stage, task_of, log, tmp_path):
    causes = [
        ({"habit": "hangs"}, "nor ended in 4 s (rollout.tool_timeout_s)"),
        ({"habit": "leaves_children"}, "left processes running: sleep"),
        ({"habit": "floods", "stream": 1}, "more than 16 MiB"),
        ({"habit": "floods", "stream": 2}, "more than 16 MiB"),
        ({"habit": "crashes"}, "exited with code 1"),
        ({"habit": "kills_its_group"}, "died of signal 15"),
        ({"habit": "never_calls"}, "without having received a reply"),
    ]
    command = f"{PROGRAM} --token {SECRET}"
    load_config(None, [f"{KEY}={command}"])  # from now on the secret is known
    keys = {"max_programs": 4, "tool_timeout_s": 4, "max_tool_failure_rate": 1}
    task = task_of(*[row for row, _ in causes], {}, agent_command=command, **keys)
    task.environment.log = tmp_path / "output.log"
    runner = stage.play(task)

    *failed, healthy = episodes_of(runner)
    assert healthy.score.value == 1 and runner.counts["tools/failures"] == len(causes)
    for episode, (_, cause) in zip(failed, causes, strict=True):
        assert episode.score.value is None and cause in episode.failure
        assert len(episode.failure) < 2500 and SECRET not in episode.failure
    assert failed[0].failure.endswith("standard error:\nstuck here")
    assert failed[4].failure.endswith("KeyError: 'planted'")
    assert len(logged(log, "port")) == 2 and logged(log, "terminated") == [[]]
    assert_nothing_is_left(log)
    output = task.environment.log.read_text()
    assert len(output) < 4 * 2**14 and SECRET not in output
    assert "[0], group 0, sample 0, standard error\nstuck here" in output
    assert "group 7" not in output  # it has printed only its reward


def test_a_limit_excuses_a_crash_but_not_a_flood(stage, task_of):
    stage.says = lambda prompt: "x" * 99
    habits = [{"habit": "crashes"}, {"habit": "floods", "stream": 1}]
    runner = stage.play(task_of(*habits, max_response_length=9, max_tool_failure_rate=1))
    assert [episode.finish for episode in episodes_of(runner)] == ["length", "failure"]


KILLED_JOB = """
import functools, os, sys
from megarl.envs.program.host import ProgramHost
from megarl.workers.pool import Workers
workers = Workers("key", functools.partial(ProgramHost, "key"), 1, 60, "key")
workers.grace_s = 0.5
words = ["sh", "-c", sys.argv[1]]
arguments = {"action": "run", "words": words, "variables": dict(os.environ), "folder": "."}
workers.submit_call(arguments | {"row": b""}, str).result()
"""


def test_a_program_ends_when_its_job_is_killed(log):
    note = f"""echo "[\\"pid\\", $!]" >> {log}"""
    script = f"trap '' TERM; sleep 600 & {note}; setsid sleep 600 & {note}; wait"
    job = subprocess.Popen([sys.executable, "-c", KILLED_JOB, script], start_new_session=True)
    wait_until(lambda: len(logged(log, "pid")) == 2, job)
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    wait_until(lambda: all(has_ended(pid) for (pid,) in logged(log, "pid")), timeout=20)


def test_an_episode_that_is_given_up_ends_its_program(stage, task_of, log):
    stage.says = lambda prompt: "x" * 99
    runner = EpisodeRunner([task_of({})])
    stage.roll_out(runner, [0], steps=3)
    runner.close()
    ((pid,),) = logged(log, "pid")
    wait_until(lambda: has_ended(pid), timeout=20)


def test_a_signal_to_the_whole_job_is_no_failure(stage, task_of, log):
    runner = stage.play(task_of({"habit": "is_signalled"}))
    (episode,) = episodes_of(runner)
    assert (episode.score.value, episode.turns, len(logged(log, "start"))) == (1, 1, 2)
    assert (runner.counts["tools/failures"], runner.counts["partial/restarted_episodes"]) == (0, 1)


@pytest.mark.slow
def test_a_group_may_be_larger_than_the_limit_and_waiting_is_no_time_out(stage, task_of, log):
    task = task_of({"habit": "sleeps"}, n=9, max_programs=2, tool_timeout_s=2)
    assert [episode.score.value for episode in episodes_of(stage.play(task))] == [1] * 9
    assert most_at_once(log) == 2


def test_paused_programs_hold_up_neither_a_step_nor_validation(stage, task_of, log):
    stage.says = lambda prompt: "x" * 29
    task = task_of({}, {}, n=3, max_programs=2, max_response_length=40)
    training = EpisodeRunner([task], budget_steps=2)
    paused = stage.roll_out(training, [0, 1], capped=True)
    assert paused == {0: State.PAUSED, 1: State.PAUSED} and len(logged(log, "start")) == 2

    validation = stage.play(replace(task), groups=[0], lockstep=True)
    assert [episode.score.value for episode in episodes_of(validation)] == [1] * 3
    # Without its own budget the younger group still waits, and says so, until the older has none.
    assert stage.roll_out(training, [1]) == {1: State.PAUSED}
    assert stage.roll_out(training, [0, 1]) == {0: State.ACCEPTED, 1: State.ACCEPTED}
    assert [episode.sampled for episode in episodes_of(training)] == [30] * 6
    assert most_at_once(log) == 4 and len(logged(log, "start")) == 9


def test_a_program_gets_its_row_as_data_and_no_key_of_the_users(
    stage, task_of, log, monkeypatch, capsys
):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GEMINI_API_KEY", "OPENAI_API_BASE"):
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("NO_PROXY", "cluster.test")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    text = f"$(touch {log}.ran) '\"\n\0 é 😀" + "long " * 100_000
    command = f"E2B_API_KEY=wanted {PROGRAM} '$HOME; a b'"
    stage.play(task_of({"habit": "shows", "text": text}, agent_command=command))

    ((line, seen, arguments),) = logged(log, "shown")
    assert json.loads(line) == {"log": str(log), "habit": "shows", "text": text}
    assert line.isascii() and line.count("\n") == 1 and arguments == ["$HOME; a b"]
    assert SECRET not in str(seen) and "PYTHONPATH" not in seen
    assert seen["OPENAI_BASE_URL"] == seen["OPENAI_API_BASE"] == seen["ANTHROPIC_BASE_URL"] + "/v1"
    assert seen["OPENAI_API_KEY"] == seen["ANTHROPIC_API_KEY"] == "megarl"
    assert seen["no_proxy"] == seen["NO_PROXY"] == "cluster.test,127.0.0.1,localhost"
    assert seen["E2B_API_KEY"] == "wanted"
    assert "GEMINI_API_KEY" in capsys.readouterr().err


def row_of(**record):
    return Row(0, [], None, "source", {}, "rows.parquet, row 1", record=record)


def test_what_json_lacks_gets_a_form():
    picture = Image.new("RGB", (2, 1), "red")
    row = row_of(
        numbers=(float("nan"), -float("inf"), 2**70, decimal.Decimal("0.10")),
        times=[datetime.date(2024, 2, 29), datetime.timedelta(minutes=1.5)],
        file={"bytes": b"\xff\x00", 7: {"b", "a"}},
        picture=picture,
    )
    read = json.loads(rows.json_line(row, KEY), parse_constant=pytest.fail)
    kind, _, data = read.pop("picture").partition(",")
    assert kind == "data:image/png;base64"
    assert Image.open(io.BytesIO(base64.b64decode(data))).tobytes() == picture.tobytes()
    assert read == {
        "numbers": [None, "-Infinity", 2**70, "0.10"],
        "times": ["2024-02-29", 90],
        "file": {"bytes": "/wA=", "7": ["a", "b"]},
    }
    with pytest.raises(UserError, match="row 1: the column z holds a value of type complex"):
        rows.plain_columns(row_of(z=[1j]), KEY)


def test_the_variables_that_a_program_inherits(monkeypatch, tmp_path):
    gone = ["AZURE_OPENAI_ENDPOINT", "OPENROUTER_API_KEY", "groq_api_key", "HF_TOKEN", "FAL_KEY"]
    gone += ["AWS_SECRET_ACCESS_KEY", "GOOGLE_APPLICATION_CREDENTIALS", "CLAUDE_CODE_USE_BEDROCK"]
    gone += ["CLAUDE_CODE_OAUTH_TOKEN", "LITELLM_PROXY_API_BASE", "ANTHROPIC_CUSTOM_HEADERS"]
    gone += ["OPENAI_PROXY", "RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT", "TORCHELASTIC_RUN_ID"]
    kept = ["PWD", "DB_PASSWORD", "HF_ENDPOINT", "SANDBOX_BASE_URL", "OPENAI_MODEL", "https_proxy"]
    kept += ["MAX_TOKENS", "TOKENIZERS_PARALLELISM", "ANSWER_KEY", "PYTHONPATH"]
    for name in gone + kept:
        monkeypatch.setenv(name, SECRET)
    monkeypatch.setenv("LD_PRELOAD", "/v/site-packages/vllm/libs/libtcmalloc.so:/lib/mine.so")
    seen = variables.inherited(Command([sys.executable], {}))
    assert [name for name in gone + kept if name in seen] == kept
    assert seen["LD_PRELOAD"] == "/lib/mine.so"

    venv.create(tmp_path / "other", symlinks=True)
    seen = variables.inherited(Command.read(KEY, f"{tmp_path}/other/bin/python").located(KEY))
    assert "PYTHONPATH" not in seen and seen["PATH"].startswith(f"{tmp_path}/other/bin:")


def test_the_fingerprint_follows_the_code_and_not_its_place_or_secrets(tmp_path):
    def fingerprint(folder, arguments="--token k-41f09a7c", **changed):
        (tmp_path / folder).mkdir()
        files = {"agent": "import rules", "rules": "import limits", "limits": "", "other": ""}
        for name, text in (files | changed).items():
            (tmp_path / folder / f"{name}.py").write_text(text)
        text = f"sh '{tmp_path / folder}/agent.py' {arguments}"
        return command_fingerprint(Command.read(KEY, text).located(KEY))

    first = fingerprint("first")
    assert first == fingerprint("moved away", "--token k-0b1c2d3e", other="edited")
    assert first != fingerprint("script", agent="import rules; edited")
    assert first != fingerprint("import", limits="edited")
    assert first != fingerprint("argument", "--hard")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("no-such-program --go", "there is no program no-such-program on the PATH"),
        ("sh missing.sh", "there is no file missing.sh"),
        (__file__, "Put its interpreter first"),
        ("sh a.sh | tee log", r"has a \| outside quotes"),
        ("agent --url $OPENAI_BASE_URL", r"has a \$ outside quotes"),
        ("sh -c 'echo", "no closing quotation"),
        ("A=1", "names no program"),
    ],
)
def test_a_command_that_cannot_run_is_refused(command, message):
    with pytest.raises(UserError, match=f"^{KEY}.*{message}"):
        Command.read(KEY, command).located(KEY)


def test_the_config_knows_the_key(monkeypatch):
    for other in ("agent=a.py:f", "environment=a.py:f", "tools=calculator"):
        with pytest.raises(UserError, match=f"{KEY} b"):
            check_keys(load_config(None, [f"{KEY}=node a.js", f"rollout.{other}"]))
    notes = ineffective_keys(load_config(None, [f"{KEY}=a", "rollout.episode_workers=2"]))
    notes += ineffective_keys(load_config(None, ["rollout.max_programs=2"]))
    assert [note.split()[0] for note in notes] == [
        "rollout.episode_workers",
        "rollout.max_programs",
    ]

    monkeypatch.setenv("OWN", "e2b-5c1d77aa")
    command = f"E2B_API_KEY=${{oc.env:OWN}} run --api-key {SECRET}"
    config = load_config(None, ["rollout.agent=a.py:f", f"tasks.own.{KEY}={command}"])
    rollout = task_configs(config)["own"].rollout
    assert (rollout.agent, rollout.agent_command[:24]) == (None, "E2B_API_KEY=e2b-5c1d77aa")
    assert SECRET not in to_yaml(config) and "e2b-5c1d77aa" not in to_yaml(config)
