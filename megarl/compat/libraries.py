"""Settings that the libraries read when they are imported."""

import contextlib
import gc
import logging
import os
import sys
import warnings
from importlib import metadata


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def _hide_media_libraries() -> None:
    """Their CUDA builds break on import beside a CPU torch, and text models need none of them."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        if metadata.version("torch").endswith("+cpu"):
            for name in ("torchvision", "torchaudio", "torchcodec"):
                sys.modules.setdefault(name, None)  # type: ignore[arg-type]


def configure_libraries() -> None:
    gc.set_threshold(200_000)  # importing makes millions of objects, and hardly any garbage
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the engine lives in this process
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for torch's host tensors
    # oneDNN compiles a kernel for each batch size, and would keep over 100 MB of them.
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "32")
    _hide_media_libraries()
    if os.environ.get("MEGARL_VERBOSE"):
        return
    quiet = {
        "VLLM_LOGGING_LEVEL": "CRITICAL",  # its errors are raised too, without pages of state
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "TRANSFORMERS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "PYTHONWARNINGS": "ignore:resource_tracker",  # it removes vLLM's shared memory after us
    }
    if os.environ.get("RANK", "0") != "0" or not os.isatty(2):
        quiet["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    for name, value in quiet.items():
        os.environ.setdefault(name, value)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
