"""The sbatch scripts: against recording stand-ins, and (slow) under a real SLURM."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.runs import arguments, finish, launch, read_lines, start, wait_until
from tests.support.worlds import ROOT

SCRIPTS = ROOT / "launch" / "slurm"
STAND_INS = {
    "scontrol": 'echo "$@" >> scontrol.log; [[ $1 != show ]] || printf "node7\\nnode8\\n"',
    "srun": 'printf "%s\\n" "$@" > srun.log\n'
    "while [[ $WAITS && ! -e $MEGARL_STOP_FILE ]]; do sleep 0.05; done; exit $STATUS",
}


@pytest.fixture
def submit(tmp_path):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_SUBMIT_DIR": str(ROOT),
        "SLURM_JOB_ID": "4711",
        "SLURM_JOB_NODELIST": "node[7-8]",
        "SLURM_JOB_NUM_NODES": "2",
        "SLURM_GPUS_ON_NODE": "8",
        "STATUS": "0",
    }
    return lambda script="train.sbatch", *words, **changes: start(
        ["bash", SCRIPTS / script, *words, "data.train_files=a b.jsonl"],
        cwd=tmp_path,
        env=job | changes,
    )


@pytest.mark.parametrize(("job", "port"), [("4711", 24711), ("4712", 24712)])
def test_the_rendezvous_is_the_first_node_at_a_port_of_the_jobs_own(submit, tmp_path, job, port):
    assert finish(submit(SLURM_JOB_ID=job)) == (0, "")
    words = (tmp_path / "srun.log").read_text().splitlines()
    assert {f"--rdzv-endpoint=node7:{port}", "--nnodes=2", "--nproc-per-node=8"} < set(words)
    assert words[-2:] == [str(ROOT / "launch" / "train.py"), "data.train_files=a b.jsonl"]
    assert "requeue" not in (tmp_path / "scontrol.log").read_text()


@pytest.mark.parametrize("missing", ["SLURM_JOB_NODELIST", "SLURM_GPUS_ON_NODE"])
def test_nothing_is_guessed(submit, tmp_path, missing):
    code, output = finish(submit(**{missing: ""}))
    assert code == 1 and output.startswith("megarl: error") and not (tmp_path / "srun.log").exists()


@pytest.mark.parametrize("status", [0, 1])
def test_the_warning_requeues_only_after_a_good_save(submit, tmp_path, status):
    job = submit(WAITS="yes", STATUS=str(status))
    wait_until((tmp_path / "srun.log").exists, job)
    job.send_signal(signal.SIGUSR1)
    assert finish(job)[0] == status
    assert ("requeue 4711" in (tmp_path / "scontrol.log").read_text()) == (status == 0)
    assert not list(tmp_path.glob(".megarl-stop-*"))


def test_the_selftest_is_never_requeued(submit, tmp_path):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$@" > srun.log; kill -USR1 $PPID; sleep 0.2\n')
    assert finish(submit("train.sbatch", "selftest")) == (0, "")
    command = (tmp_path / "srun.log").read_text()
    assert command.endswith(f" {ROOT}/launch/selftest.py data.train_files=a b.jsonl\n")
    assert "requeue" not in (tmp_path / "scontrol.log").read_text()


def test_each_torchrun_gets_its_nodes_name_who_hosts_and_the_venv(submit, tmp_path):
    torchrun = tmp_path / "other" / "bin" / "torchrun"
    code, output = finish(submit(MEGARL_VENV=str(tmp_path / "other")))
    assert code == 1 and f"there is no {torchrun}" in output
    torchrun.parent.mkdir(parents=True)
    torchrun.write_text('#!/bin/sh\necho "$PET_LOCAL_ADDR $PET_RDZV_CONF ${PATH%%:*}"\n')
    torchrun.chmod(0o755)
    (tmp_path / "srun").write_text(
        "#!/usr/bin/env bash\nwhile [[ $1 == --* ]]; do shift; done\n"
        'for n in 7 8; do SLURMD_NODENAME=node$n "$@"; done\n'
    )
    output = f"node7 is_host=1 {torchrun.parent}\nnode8 is_host=0 {torchrun.parent}\n"
    assert finish(submit(MEGARL_VENV=str(tmp_path / "other"))) == (0, output)


def test_the_container_variant(submit, tmp_path):
    assert "set MEGARL_IMAGE" in finish(submit("train_container.sbatch"))[1]
    assert finish(submit("train_container.sbatch", MEGARL_IMAGE="i", MEGARL_MOUNTS="/d:/d"))[0] == 0
    mounts = f"--container-mounts={ROOT}:{ROOT},{tmp_path}:{tmp_path},/d:/d"
    words = (tmp_path / "srun.log").read_text().splitlines()
    assert {"--container-image=i", mounts} < set(words[: words.index("torchrun")])


def test_srun_without_torchrun_is_refused(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    settings = arguments(model_folder("llama"), tmp_path)
    code, output = launch([sys.executable, ROOT / "launch" / "train.py", *settings])
    assert code == 1 and "each would train alone" in output


@pytest.fixture
def cluster(monkeypatch):
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.fail("needs root, and: apt-get install slurmctld slurmd slurm-client munge")
    folder = Path(tempfile.mkdtemp(prefix="slurm"))  # a socket's path must be short
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    script = ROOT / "tests" / "slurm" / "cluster.sh"
    try:
        subprocess.run([script, "start", folder], check=True, timeout=60)
        yield
    finally:
        subprocess.run([script, "stop", folder], timeout=60)


@pytest.mark.slow
@pytest.mark.usefixtures("cluster")
def test_a_real_slurm_warns_and_the_job_saves_and_comes_back(model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGARL_RANKS_PER_NODE", "1")
    monkeypatch.setenv("MEGARL_ROOT", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    log, run = tmp_path / "job.out", tmp_path / "run"
    options = ["trainer.steps=100000", "trainer.dump_samples=false"]
    settings = arguments(model_folder("llama"), tmp_path, *options)
    # The script asks for its warning five minutes before the limit; SLURM may be a minute early.
    submit = ["sbatch", "--parsable", "--nodes=2", "--time=7", f"--output={log}"]
    code, job = launch([*submit, SCRIPTS / "train.sbatch", *settings], cwd=tmp_path)
    assert code == 0, job

    def said(text):
        return log.exists() and text in log.read_text()

    wait_until(lambda: said("requeueing job") or said("megarl: error"), timeout=240)
    assert "MinMemoryNode=0" in launch(["scontrol", "show", "job", job.strip()])[1]
    assert said("trainer TP1 x PP1 x DP2") and said("requeueing job"), log.read_text()
    stopped_at = read_lines(run / "metrics.jsonl")[-1]["step"]
    wait_until(lambda: said(f"resuming from {run}/checkpoints/step_{stopped_at}"), timeout=240)
    wait_until(lambda: said(f" {stopped_at + 2}/100000"))
    (run / "STOP").touch()
    wait_until(lambda: launch(["squeue", "--noheader"])[1] == "")
    assert "JobState=COMPLETED" in launch(["scontrol", "show", "job", job.strip()])[1]
    steps = [line["step"] for line in read_lines(run / "metrics.jsonl")]
    assert steps == list(range(1, len(steps) + 1)) and log.read_text().count("requeueing") == 1
