"""Jobs in which something breaks, under the real torchrun."""

import json
import random
import re
import signal
import time

import pytest

from megarl.checkpoint.format import read_manifest
from tests.support import agents
from tests.support.runs import (
    BIN,
    REPEATABLE,
    arguments,
    assert_replays,
    assert_same_run,
    dumps,
    finish,
    kill_job,
    launch,
    start,
    step_metrics,
    torchrun,
    wait_until,
)
from tests.support.worlds import ROOT, free_port

TRAIN, FAULTY = ROOT / "launch" / "train.py", ROOT / "tests" / "support" / "faulty_train.py"
slow = pytest.mark.slow


@pytest.fixture
def settings(model_folder, tmp_path):
    return arguments(model_folder("llama"), tmp_path, "trainer.save_every=1")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        pytest.param("raise:backward:1", "ArithmeticError: planted", marks=slow),
        pytest.param("raise:rollout:0", "ArithmeticError: planted", marks=slow),
        pytest.param("raise:save:1", "ArithmeticError: planted", marks=slow),
        pytest.param("die:backward:0", "rank 0 (pid", marks=slow),
    ],
)
def test_the_job_ends_with_the_real_cause(settings, monkeypatch, record_property, fault, cause):
    monkeypatch.setenv("FAULT", fault)
    code, output = launch([*torchrun(2, script=FAULTY), *settings])
    record_property("seconds", time.time() - float(re.search(r"fault at (\S+)", output)[1]))
    assert code != 0
    assert output.count("megarl: ") == output.count(cause) == 1, output
    assert "Connection closed" not in output


@slow
def test_a_stall_is_reported_and_a_restart_goes_on(settings, monkeypatch, model_folder, tmp_path):
    monkeypatch.setenv("FAULT", "stall:backward:1")
    command = torchrun(2, "--max-restarts=1", script=FAULTY)
    code, output = launch([*command, *settings, "trainer.timeout_s=20", "trainer.resume=never"])
    assert code == 0, output
    assert "no progress in phase update_actor for 20 s" in output
    assert output.count("is in phase update_actor:") == 2 and "in strike" in output
    assert "resuming from" in output and "step_1" in output
    assert_replays(model_folder("llama"), tmp_path / "run")


@slow
def test_two_agents_form_one_job_and_end_together(settings, tmp_path, record_property):
    meeting = ["--nnodes=2", "--nproc_per_node=1", "--master_addr=127.0.0.1"]
    command = [BIN / "torchrun", *meeting, f"--master_port={free_port()}"]
    options = [*settings, "trainer.steps=1000"]
    jobs = [start([*command, f"--node_rank={n}", TRAIN, *options]) for n in range(2)]
    wait_until(lambda: (tmp_path / "run" / "checkpoints" / "step_2").exists(), *jobs)
    kill_job(jobs[1])
    killed = time.time()
    code, output = finish(jobs[0])
    record_property("seconds", time.time() - killed)
    assert code != 0 and "trainer TP1 x PP1 x DP2" in output
    assert re.search(r"megarl: rank 1 \(pid \d+ on \S+\) died without a message", output), output
    finish(jobs[1])


@slow
def test_sigterm_to_torchrun_saves(settings, tmp_path):
    job = start([*torchrun(2), *settings, "trainer.steps=1000", "trainer.save_every=0"])
    wait_until(lambda: (tmp_path / "run" / "samples" / "step_2.jsonl").exists(), job)
    job.send_signal(signal.SIGTERM)
    _, output = finish(job)
    assert "got SIGTERM" in output
    last = step_metrics(tmp_path / "run")[-1]["step"]
    assert (tmp_path / "run" / "checkpoints" / f"step_{last}").is_dir()


@slow
def test_twenty_kills_change_nothing(settings, tmp_path, record_property):
    options = [*settings, *REPEATABLE, "trainer.steps=60", "trainer.keep_checkpoints=1"]
    code, output = launch([*torchrun(2), *options, f"trainer.output_dir={tmp_path / 'whole'}"])
    assert code == 0, output

    rng, draft, in_a_save = random.Random(0), tmp_path / "run" / "checkpoints" / ".draft", 0
    for attempt in range(20):
        job = start([*torchrun(2), *options])
        next(line for line in job.stdout if line.startswith("step"))
        time.sleep(rng.uniform(0, 1.2))
        if attempt % 3 == 0:
            wait_until(draft.exists, job)
            time.sleep(rng.uniform(0, 0.1))
        kill_job(job)
        assert finish(job)[0] == -signal.SIGKILL
        in_a_save += draft.exists()
    record_property("kills_in_a_save", in_a_save)
    assert in_a_save >= 3 and not (tmp_path / "run" / "hf").exists()
    code, output = launch([*torchrun(2), *options])
    assert code == 0, output
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@slow
@pytest.mark.parametrize("code", ["environment=FILE:Database", "agent=FILE:twice"])
def test_a_killed_run_with_open_episodes_resumes(settings, model_folder, tmp_path, code):
    (tmp_path / "rows.json").write_text(json.dumps({"seed": 0, "log": str(tmp_path / "log")}))
    options = [*settings, f"rollout.{code}".replace("FILE", agents.__file__), "trainer.steps=8"]
    options += [f"data.train_files={tmp_path / 'rows.json'}", "rollout.max_response_length=150"]
    options += ["rollout.partial.mode=budget", "rollout.partial.oversample=2"]
    job = start([*torchrun(2), *options])
    wait_until((tmp_path / "run" / "checkpoints" / "step_1").exists, job)
    kill_job(job)
    finish(job)
    code, output = launch([*torchrun(2), *options])
    assert code == 0 and "restarted episodes" in output, output
    trained = {sample["group"] for step in dumps(tmp_path / "run") for sample in step}
    pool = read_manifest(tmp_path / "run" / "checkpoints" / "step_8").pool
    assert sorted([*trained, *(group.id for group in pool.groups)]) == list(
        range(pool.tasks[0].cursor)
    )
