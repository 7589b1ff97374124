"""Importing this module loads torch and Megatron for dry runs, in a process that does nothing else.

It hides the machine's GPUs, and the libraries whose kernels do not run on meta tensors.
"""

import gc
import importlib
import os
import sys

from megarl.compat import libraries, noise, startup

os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1", TORCHDYNAMO_DISABLE="1")
for _name in ("transformer_engine", "apex"):
    sys.modules[_name] = None  # type: ignore[assignment]
libraries.configure_libraries()
with noise.quiet():
    startup.register_operators_quickly()
    importlib.import_module("megarl.dry_run.trainer")
gc.freeze()
