"""What a CPU job does about its cores: touching memory ahead, and not spinning beside others."""

import os
import subprocess
import sys

import pytest

from megarl.compat import openmp
from tests.support.worlds import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="glibc and GNU OpenMP")

# With an endless spin, a worker sleeps only because of the team that `without_spinning` holds.
SPINNING = """
import ctypes, os, pathlib, time
os.environ |= {"OMP_NUM_THREADS": "2", "GOMP_SPINCOUNT": "infinite"}
import torch
from megarl.compat import openmp

def state_after_work(awaited):
    torch.ones(2**20).sum()
    for _ in range(200):
        time.sleep(0.05)
        state = pathlib.Path(f"/proc/self/task/{worker}/stat").read_text().split(") ")[1][0]
        if state == awaited:
            break
        torch.ones(2**20).sum()
    return state

before = set(os.listdir("/proc/self/task"))
torch.ones(2**20).sum()
(worker,) = set(os.listdir("/proc/self/task")) - before
states = [state_after_work("R")]
with openmp.without_spinning(ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)):
    states.append(state_after_work("S"))
print(*states, state_after_work("R"))
"""

TOUCHING = """
import threading, torch
from megarl.compat import heap
from megarl.distributed import device

def used_mib():
    return device.used_bytes() / 2**20

device.claim(0)
start = used_mib()
with heap.touching(2**27):
    for thread in threading.enumerate():
        if thread.name == "megarl-heap":
            thread.join()
touched = used_mib()
tensor = torch.ones(2**27 - 2**23, dtype=torch.uint8)
print(touched - start, used_mib() - touched)
"""


def output_of(script):
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, cwd=ROOT, text=True, timeout=120).split()


@pytest.mark.skipif(os.cpu_count() < 2, reason="one core never spins")
def test_a_sleeping_team_stops_the_spinning_until_it_ends():
    assert output_of(SPINNING) == ["R", "S", "R"]


def test_a_busy_interval_starts_the_wait_for_calm_again():
    intervals = iter([False] * 9 + [True] + [False] * 12)
    openmp.wait_for_calm(lambda: next(intervals))
    assert len(list(intervals)) == 2


def test_tensors_get_the_pages_that_were_touched():
    touched, further = map(float, output_of(TOUCHING))
    assert touched > 100 and further < 20
