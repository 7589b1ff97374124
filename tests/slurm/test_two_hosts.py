"""A job across two hosts: network namespaces joined by veth, with no route to anywhere else.

Each host's own name resolves to loopback, as Debian sets it up. These tests need root and `ip`.
"""

import os
import re
import shutil
import subprocess

import pytest

from tests.support.runs import (
    BIN,
    arguments,
    assert_replays,
    finish,
    kill_job,
    start,
    step_metrics,
    wait_until,
)
from tests.support.worlds import ROOT

pytestmark = pytest.mark.slow
ADDRESSES = {"alpha": "192.0.2.1", "beta": "192.0.2.2"}
ISOLATED = "198.51.100.2"  # a second interface of beta, to which alpha has no route
FULL_NAME = {"alpha": "127.0.1.1 alpha.localdomain alpha"}  # beta knows only the short one
# Gives a process in a namespace the host's name, name lookup and shared memory.
BOOT = """set -e
hostname "$0"
mount --bind "$0.hosts" /etc/hosts
mount --bind nsswitch.conf /etc/nsswitch.conf
mount -t tmpfs shm /dev/shm
exec "$@"
"""


def namespace(host):
    return f"megarl-{os.getpid()}-{host}"


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@pytest.fixture(scope="module")
def network():
    if not shutil.which("ip") or os.geteuid():
        pytest.fail("needs root, and: apt-get install iproute2")
    alpha, beta = map(namespace, ADDRESSES)
    try:
        ip(f"netns add {alpha}")
        ip(f"netns add {beta}")
        ip(f"-n {alpha} link add to-beta type veth peer name to-alpha netns {beta}")
        ip(f"-n {beta} link add storage type veth peer name unused")
        for name, link, address in (
            (alpha, "to-beta", ADDRESSES["alpha"]),
            (beta, "to-alpha", ADDRESSES["beta"]),
            (beta, "storage", ISOLATED),
        ):
            ip(f"-n {name} address add {address}/24 dev {link}")
            ip(f"-n {name} link set {link} up")
            ip(f"-n {name} link set lo up")
        yield
    finally:
        for name in (alpha, beta):
            subprocess.run(["ip", "netns", "delete", name])


@pytest.fixture
def job(network, model_folder, tmp_path):
    """Starts a torchrun on each host. `own` replaces a host's line about itself in /etc/hosts."""
    agents = []
    (tmp_path / "nsswitch.conf").write_text("passwd: files\nhosts: files\n")

    def run(*overrides, own=None, local_addr=False, **variables):
        settings = arguments(model_folder("llama"), tmp_path, *overrides)
        for host in ADDRESSES:
            command = [BIN / "torchrun", "--nnodes=2", "--nproc_per_node=1", "--rdzv-backend=c10d"]
            command += [f"--local-addr={host}"] if local_addr else []
            command += ["--rdzv-endpoint=alpha:29400", ROOT / "launch" / "train.py", *settings]
            lines = [(own or {}).get(host, f"127.0.1.1 {host}"), "127.0.0.1 localhost"]
            lines += [f"{address} {name}" for name, address in ADDRESSES.items() if name != host]
            (tmp_path / f"{host}.hosts").write_text("\n".join(lines) + "\n")
            enter = ["ip", "netns", "exec", namespace(host), "unshare", "--uts", "--mount"]
            env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
            agents.append(start([*enter, "sh", "-c", BOOT, host, *command], cwd=tmp_path, env=env))
        return agents[-2:]

    yield run
    for agent in agents:
        if agent.poll() is None:
            kill_job(agent)


def test_it_trains_loses_a_host_and_resumes(job, model_folder, tmp_path):
    run = tmp_path / "run"
    alpha, beta = job("trainer.save_every=1", "trainer.steps=1000")
    wait_until((run / "checkpoints" / "step_2").exists, alpha, beta)
    kill_job(beta)
    code, output = finish(alpha, timeout=90)
    assert code != 0 and re.search(r"rank 1 \(pid \d+ on beta\) died", output), output

    steps = len(step_metrics(run)) + 2
    again = job(f"trainer.steps={steps}", own=FULL_NAME, local_addr=True)  # the last test's mend
    (code, output), (other_code, other_output) = map(finish, again)
    assert code == other_code == 0, output + other_output
    assert "resuming from" in output and len(step_metrics(run)) == steps
    assert_replays(model_folder("llama"), run)


@pytest.mark.parametrize(
    ("setup", "mend"),
    [
        ({"GLOO_SOCKET_IFNAME": "lo"}, "On beta set GLOO_SOCKET_IFNAME=to-alpha"),
        ({"GLOO_SOCKET_IFNAME": "to-beta"}, "beta has no interface to-beta .* to-alpha"),
        ({"own": {"beta": f"{ISOLATED} beta"}}, "On beta set GLOO_SOCKET_IFNAME=to-alpha"),
    ],
)
def test_hosts_that_cannot_connect_name_the_mend(job, tmp_path, setup, mend):
    results = [finish(agent, timeout=90) for agent in job(**setup)]
    output = "".join(text for _, text in results)
    assert all(code for code, _ in results) and re.search(mend, output), output
    assert not (tmp_path / "run").exists()


def test_a_first_host_whose_full_name_the_other_does_not_know(job):
    _, beta = job(own=FULL_NAME)
    code, output = finish(beta, timeout=90)
    assert code != 0 and re.search("beta cannot reach .*alpha.localdomain.* --local-addr", output)
