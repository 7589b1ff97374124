"""megarl leaves the calling program's process as it found it, and hides only named messages."""

import gc
import logging
import os
import signal
import subprocess
import sys
import warnings

import pytest

from megarl.compat import libraries, noise
from tests.support.worlds import ROOT


def process_state():
    root = logging.getLogger()
    return {
        "filters": list(warnings.filters),
        "logging": (list(root.handlers), root.level, root.manager.disable),
        "signals": {number: signal.getsignal(number) for number in signal.Signals},
        "gc": gc.get_threshold(),
        "excepthook": sys.excepthook,
    }


def emit():
    """A named and an unknown message of each kind."""
    warnings.warn("Apex is not installed. Falling back to Torch Norm", stacklevel=1)
    warnings.warn("something new", stacklevel=1)
    logger = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
    logger.warning("%s: Failed to load weights", "RotaryEmbedding")
    logger.warning("%s: Failed to load weights", "QKVParallelLinear")


@pytest.mark.parametrize(("verbose", "shown"), [("", 1), ("0", 1), ("1", 2)])
def test_only_named_messages_are_hidden_and_only_inside(monkeypatch, caplog, verbose, shown):
    monkeypatch.setenv("MEGARL_VERBOSE", verbose)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    with warnings.catch_warnings(record=True, action="always") as seen:
        with noise.quiet():
            with noise.quiet():
                pass
            emit()
        assert len(seen) == len(caplog.messages) == shown
        assert str(seen[-1].message) == "something new"
        assert caplog.messages[-1] == "QKVParallelLinear: Failed to load weights"
        emit()
        assert len(seen) == len(caplog.messages) == shown + 2


def test_weights_that_were_not_loaded_are_hidden_only_if_all_are_derived(monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    logger = logging.getLogger("vllm.model_executor.model_loader.reload.inplace")
    derived = {f"model.layers.0.self_attn.mla_attn.{name}" for name in ("W_UV", "W_UK_T")}
    with noise.quiet():
        for names in (derived, derived | {"lm_head.weight"}):
            logger.warning("Following weights were not loaded from checkpoint: %s", names)
    assert len(caplog.messages) == 1 and "lm_head.weight" in caplog.messages[0]


def test_an_unknown_warning_is_not_repeated_at_every_call():
    with warnings.catch_warnings(record=True, action="default") as seen:
        for _ in range(3):
            with noise.quiet():
                emit()
    assert len(seen) == 1


def test_what_a_library_changes_is_undone_even_after_an_error():
    before = process_state()
    with pytest.raises(KeyError), noise.quiet():
        warnings.simplefilter("ignore")
        logging.getLogger().addHandler(logging.NullHandler())
        logging.getLogger().setLevel(logging.DEBUG)
        logging.disable(logging.ERROR)
        signal.signal(signal.SIGTERM, lambda *_: None)
        sys.excepthook = print
        assert all(value != before[name] for name, value in process_state().items())
        raise KeyError
    assert process_state() == before


def test_configuring_twice_changes_nothing_and_keeps_the_users_settings(monkeypatch):
    user = {"PATH": "/nowhere", "VLLM_LOGGING_LEVEL": "DEBUG", "CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    monkeypatch.setattr(os, "environ", user | {"MEGARL_DEVICE": "cpu"})
    before = process_state()
    libraries.configure_libraries()
    once = dict(os.environ)
    libraries.configure_libraries()
    assert os.environ == once and process_state() == before
    assert once["PATH"] == f"/nowhere:{os.path.dirname(sys.executable)}"
    assert once["CUDA_DEVICE_MAX_CONNECTIONS"] == "8" and "VLLM_CONFIGURE_LOGGING" not in once
    assert once["VLLM_ALLREDUCE_USE_FLASHINFER"] == "0" and once["CUDA_VISIBLE_DEVICES"] == ""


CALLER = """
import logging, os, resource, sys
from tests.unit.test_noise import libraries, noise, process_state

log = logging.getLogger("caller")
log.addHandler(logging.FileHandler(sys.argv[1], "w"))
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 4096))
before = process_state()
libraries.configure_libraries()
with noise.quiet():
    assert "torch" not in sys.modules and os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] == "1"
    import megatron.core, transformers, vllm.logger
    import torch.distributed as dist
    from megarl.distributed.world import World

    assert not transformers.logging.is_progress_bar_enabled()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    callers_group = dist.group.WORLD
    for _ in range(2):
        world = World(60)
        world.connect(generates=False)
        assert world.all_gather(7) == [7] and dist.group.WORLD is callers_group
        assert not world.connect_to_store().check(["stop"])
        world.store.set("stop", "left by this world")
    dist.destroy_process_group()
    World(60).connect(generates=False)
assert process_state() == before
assert transformers.logging.is_progress_bar_enabled()
assert transformers.logging.get_verbosity() == logging.WARNING
assert resource.getrlimit(resource.RLIMIT_NOFILE) == (4096, 4096)
log.warning("still open")
os._exit(0)
"""


def test_a_caller_with_its_own_logging_and_process_group(tmp_path):
    kept = {name: os.environ[name] for name in ("PATH", "HOME", "CUDA_VISIBLE_DEVICES")}
    command = [sys.executable, "-c", CALLER, tmp_path / "log"]
    result = subprocess.run(command, cwd=ROOT, env=kept, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
    assert (tmp_path / "log").read_text() == "still open\n"
