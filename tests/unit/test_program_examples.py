"""The examples of programs, with a scripted engine. Some need their own virtual environment."""

import shutil
import socket

import pytest

from megarl.config import load_config
from tests.support.playing import episodes_of
from tests.support.runs import ROOT, read_lines
from tests.unit import test_episodes

pytestmark = pytest.mark.slow
renderer = test_episodes.renderer
stage = test_episodes.stage
SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
REPAIRS = read_lines(ROOT / "examples" / "data" / "repairs.jsonl")


@pytest.fixture
def command_of(monkeypatch):
    def find(example):
        command = load_config(f"examples/{example}/config.yaml").rollout.agent_command
        if not (ROOT / command.split()[0]).exists():
            pytest.skip("needs the virtual environment that docs/agent-programs.md describes")
        return command

    monkeypatch.chdir(ROOT)
    return find


@pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
def test_the_example_in_node(stage):
    stage.says = lambda prompt: "It is 12."
    records = [{"question": "5 + 7?", "answer": "12"}, {"question": "1 + 1?", "answer": 2}]
    task = stage.task(records, agent_command=f"node {ROOT / 'examples' / 'node_agent.mjs'}", n=1)
    assert [episode.score.value for episode in episodes_of(stage.play(task))] == [1, 0]


def test_a_verifiers_taskset_scores_its_answers(stage, command_of):
    def says(prompt):
        asked = prompt.partition("What is ")[2].partition("?")[0]
        return f"It is {sum(map(int, asked.split(' + '))) + len(stage.requests) - 1}."

    stage.says = says
    task = stage.task([{"seed": 3}], agent_command=command_of("verifiers_env"), max_programs=1)
    assert [episode.score.value for episode in episodes_of(stage.play(task))] == [1, 0]


def test_mini_swe_agent_repairs_a_module_inside_its_sandbox(stage, command_of, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        commands = [
            f"echo > /dev/tcp/127.0.0.1/{server.getsockname()[1]}; ls {tmp_path}; env",
            "sed -i 's/n + 2/n * 2/' module.py",
            SUBMIT,
        ]

        def says(prompt):
            if "double" not in prompt:  # this episode runs into its limit of turns
                return "```mswea_bash_command\nls\n```"
            return f"```mswea_bash_command\n{commands[prompt.count('<returncode>')]}\n```"

        stage.says = says
        keys = {"n": 1, "max_turns": 3, "max_total_length": 20_000}
        task = stage.task(REPAIRS[:2], agent_command=command_of("coding_harness"), **keys)
        repaired, unrepaired = episodes_of(stage.play(task))

    assert (repaired.finish, repaired.score.value, len(repaired.sequences)) == ("stop", 1, 1)
    assert (unrepaired.finish, unrepaired.score.value) == ("turns", 0)
    seen = repaired.messages[1]["content"]
    assert "Connection refused" in seen and "No such file" in seen and "OPENAI" not in seen


def test_without_its_sandbox_mini_swe_agent_runs_nothing(stage, command_of):
    command = f"MSWEA_BUBBLEWRAP_EXECUTABLE=false {command_of('coding_harness')}"
    task = stage.task(REPAIRS[:1], agent_command=command, n=1, max_tool_failure_rate=1)
    (episode,) = episodes_of(stage.play(task))
    assert "bubblewrap cannot run" in episode.failure and not stage.requests
