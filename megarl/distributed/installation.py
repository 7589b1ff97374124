"""Refuses a job whose installation does not fit the node, and names the fix."""

import glob
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

import torch

from megarl.compat.libraries import vllm_build
from megarl.distributed import device
from megarl.utils.errors import UserError

_GPU_DEVICE_FILES = "/dev/nvidia[0-9]*"
_OLDEST_DRIVER = {"12": 525, "13": 580}  # for each major version of CUDA
_OR_USE_CPU = "To run on the CPU on purpose, set MEGARL_DEVICE=cpu."


def check_gpus_are_usable() -> None:
    """Raise UserError if the job should run on GPUs and torch cannot use them.

    torch itself only warns, and the job would train on the CPU.
    """
    wanted = os.environ.get("MEGARL_DEVICE", "")
    if wanted not in ("", "cpu", "gpu"):
        raise UserError(f"MEGARL_DEVICE must be cpu or gpu, not {wanted}")
    if device.is_gpu():
        if wanted == "cpu":
            raise UserError(
                "MEGARL_DEVICE=cpu came after CUDA had started in this process. "
                'Start it with CUDA_VISIBLE_DEVICES="" instead.'
            )
        return
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if wanted == "cpu" or (is_hidden and not wanted):
        return
    drivers = _driver_of_each_gpu()
    if drivers or glob.glob(_GPU_DEVICE_FILES):
        raise unusable_gpus(drivers)
    if wanted or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        reason = "MEGARL_DEVICE is gpu" if wanted else "SLURM gave this job GPUs"
        raise UserError(
            f"{reason}, but this node shows none. Run on a GPU node, and in a container pass "
            f"the GPUs through. {_OR_USE_CPU}"
        )


def unusable_gpus(drivers: list[str] | None = None) -> UserError:
    """Return an error that explains why torch cannot start CUDA on this node's GPUs."""
    if drivers is None:
        drivers = _driver_of_each_gpu()
    cuda = torch.version.cuda
    oldest = _OLDEST_DRIVER.get((cuda or "").partition(".")[0], 0)
    if cuda is None:
        cause = f"torch {torch.__version__} is built without CUDA. {_reinstall('gpu')}"
    elif not drivers:
        cause = (
            "nvidia-smi lists none. Check that the job asks for GPUs (--gpus-per-node), and that "
            "the NVIDIA driver is loaded."
        )
    elif int(drivers[0].partition(".")[0]) < oldest:
        cause = (
            f"it needs NVIDIA driver {oldest} or newer for CUDA {cuda}, and the node has "
            f"{drivers[0]}. Update the driver, or put NVIDIA's cuda-compat libraries on "
            "LD_LIBRARY_PATH."
        )
    else:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        cause = (
            f"CUDA {cuda} does not start with driver {drivers[0]}. Check CUDA_VISIBLE_DEVICES "
            f"({'not set' if visible is None else repr(visible)}); for CUDA's own message run: "
            'python -c "import torch; torch.cuda.init()".'
        )
    return UserError(f"this node has GPUs, but torch cannot use them: {cause} {_OR_USE_CPU}")


def check_vllm_build() -> None:
    """Raise UserError if vLLM is built for another device than the job runs on.

    An installation without vLLM passes, since the trainer works without it.
    """
    if vllm_build() == "cpu" and device.is_gpu():
        raise UserError(
            f"this job runs on GPUs, but vLLM is built for the CPU. {_reinstall('gpu')} "
            + _OR_USE_CPU
        )
    if vllm_build() == "gpu" and not device.is_gpu():
        raise UserError(
            "this job runs on the CPU, but vLLM is built for GPUs. Run it where a GPU is visible, "
            f"or switch builds. {_reinstall('cpu')}"
        )


def check_c_compiler() -> None:
    """Raise UserError if the job runs on GPUs, and Triton cannot build the helper that it needs.

    Triton launches kernels through a Python extension in C, which it compiles at its first use.
    """
    if not device.is_gpu():
        return
    problems = []
    named = os.environ.get("CC")
    if named is not None and not shutil.which(named):
        problems.append(f"CC is {named!r}, which is not a program: correct it or unset it")
    if named is None and not (shutil.which("gcc") or shutil.which("clang")):
        problems.append("there is no C compiler: install gcc, or set CC to one")
    header = _python_header()
    if not header.exists():
        package = f"python{sysconfig.get_python_version()}-dev"
        problems.append(f"{header} is missing: install Python's headers, on Debian {package}")
    if problems and not _triton_starts():
        raise UserError(
            "Triton, which runs the GPU kernels of vLLM and the trainer, compiles a helper in C "
            f"on this node. But {'. And '.join(problems)}."
        )


CHECKS = (check_gpus_are_usable, check_vllm_build, check_c_compiler)


def _python_header() -> Path:
    """Return the path at which Triton expects Python.h."""
    scheme = sysconfig.get_default_scheme()
    if scheme == "posix_local":  # Debian's, whose own folder has no headers
        scheme = "posix_prefix"
    return Path(sysconfig.get_path("include", scheme), "Python.h")


def _triton_starts() -> bool:
    """Say whether Triton can start all the same, as it can with the helper in its cache."""
    try:
        from triton.runtime import driver

        return bool(driver.active)
    except Exception:  # a failed build raises many kinds
        return False


def _reinstall(target: str) -> str:
    return (
        f"Run MEGARL_DEVICE={target} launch/setup.sh, or install megarl[{target}] "
        "in a new environment."
    )


def _driver_of_each_gpu() -> list[str]:
    """Ask nvidia-smi for each GPU's driver version. Return no versions if it cannot answer."""
    if not shutil.which("nvidia-smi"):
        return []
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True)
    return [] if result.returncode else result.stdout.split()
