"""Hides harmless messages of torch, vLLM and Megatron, and undoes their global side effects.

Only the messages listed here are hidden. Any other warning shows, and MEGARL_VERBOSE=1 shows all.
"""

import contextlib
import gc
import logging
import os
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from megarl.compat.libraries import is_verbose

# How the harmless Python warnings begin, as regular expressions.
_WARNINGS = (
    # Megatron, on optional packages. `megarl doctor` and docs/gpu.md say what is used instead.
    r"Transformer Engine and Apex are not installed",
    r"Apex is not installed",
    # Megatron, on its own defaults and internals.
    r"full scope is deprecated",
    r"MimoModelConfig is experimental",
    r"SequentialMLP is deprecated",
    r"`sequence_parallel` is set to `True`, but tensor model parallel size is 1",  # of an expert
    r"\w+ was called without `pg_collection`",
    r"The \.grad attribute of a Tensor that is not a leaf Tensor",
    # torch, on the way in which Megatron and vLLM call it.
    r"`load_state_dict` is deprecated",
    r"The argument order of load has been changed",
    r"torch\.distributed is disabled, unavailable or uninitialized, assuming the intent",
    r"`torch\.distributed\.(reduce_op|reduce_scatter_tensor|all_gather_into_tensor)` is deprecated",
)

# The same for log messages, by the exact name of their logger.
_LOGS = {
    "vllm.engine.arg_utils": (
        r"The global random seed is set to",
        r"This model does not officially support disabling chunked prefill",
    ),
    "vllm.config.vllm": (
        r"Enforce eager set",
        r"Inductor compilation was disabled",
        r"Model Runner V2 requires Triton",
    ),
    # The engine works on token ids, so it has no tokenizer.
    "vllm.renderers.base": (r"Chat template warmup failed", r"Using None for EOS token id"),
    # These modules have no weights of their own to receive in a weight sync, or get them later.
    "vllm.model_executor.model_loader.reload.layerwise": (
        r"(\w*RotaryEmbedding|ParallelLMHead|OAIAttention|Gemma\w+Model): Failed to load weights",
        r"(FalconH1SSMDecoderLayer|Gemma4SelfDecoderLayers): Failed to load weights",
    ),
    # A float32 trainer's vectors, for a family that vLLM runs only in bfloat16.
    "vllm.model_executor.models.utils": (
        r"Attempted to load weight \S+ with dtype torch\.float32 into .* torch\.bfloat16",
    ),
    # Latent attention derives these two from a weight that it does receive.
    "vllm.model_executor.model_loader.reload.inplace": (
        r"Following weights were not loaded from checkpoint: \{('[\w.]+\.W_U(V|K_T)'(, )?)+\}",
        # On the transformers backend, the experts hold these under a second name.
        r"Following weights were not loaded from checkpoint: "
        r"\{('[\w.]+\.experts\.(gate\.|_shared_exp|routed_experts\.e_score)[\w.]+'(, )?)+\}",
    ),
    # Pages of engine state, ahead of an error that is raised anyway.
    "vllm.logging_utils.dump_input": (r"Dumping ",),
    # Left by an earlier engine in this process.
    "vllm.platforms.interface": (r"Unknown vLLM environment variable detected: VLLM_DIST_IDENT",),
    "vllm.triton_utils.dispatcher": (r"Kernel \S+ is already registered",),
    # On the CPU only.
    "vllm.triton_utils.importing": (r"Triton is installed, but doesn't include CPU backend",),
    "vllm.config.compilation": (r"Op 'rotary_embedding' not present in model",),
    "vllm.platforms.cpu": (r"Triton is not installed", r"Reset SSM cache type"),
    "vllm.v1.worker.cpu_worker": (
        r"\S+ is not found in LD_PRELOAD",
        r"sleep mode is not supported on CPU",
        r"CPU backend doesn't allow to use `torch\.set_num_threads`",
    ),
    "vllm.utils.torch_utils": (r"OMP_NUM_THREADS=\d+ is set",),
    "torch.utils.cpp_extension": (r"No CUDA runtime is found",),
    # Deprecations within megatron-core 0.21.
    "megatron.core.models.gpt.gpt_model": (r"GPTModel IS DEPRECATED",),
    "megatron.core.distributed.distributed_data_parallel": (
        r"DistributedDataParallel: full_param_layout not provided",
    ),
    "megatron.core.dist_checkpointing.strategies.common": (r"\w+_common is deprecated",),
    # megarl reports overlong prompts, and a reward model's missing weights, in its own words.
    "transformers.tokenization_utils_base": (r"Token indices sequence length is longer",),
    "transformers.modeling_utils": (r".*ForSequenceClassification LOAD REPORT",),
    "huggingface_hub.utils._http": (r"(Warning: )?You are sending unauthenticated requests",),
}

_WARNING_FILTER = ("ignore", re.compile("|".join(_WARNINGS)), Warning, None, 0)
_LOG_PATTERNS = {name: re.compile("|".join(starts)) for name, starts in _LOGS.items()}

_lock = threading.RLock()
_depth = 0
_undo = contextlib.ExitStack()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """This context manager hides the libraries' known harmless warnings and logs. It may nest.

    When the outermost block ends, the warnings filters, root logger, progress bars, signal
    handlers, exception hook and garbage collector thresholds are again what they were when it
    began.
    """
    global _depth
    try:
        with _lock:
            _depth += 1
            if _depth == 1:
                _begin(_undo)
        yield
    finally:
        with _lock:
            _depth -= 1
            if _depth == 0:
                _undo.close()


def _begin(undo: contextlib.ExitStack) -> None:
    # `catch_warnings` would forget which warnings have been shown, and repeat them at every call.
    filters: Any = warnings.filters
    undo.callback(filters.__setitem__, slice(None), list(filters))
    root = logging.getLogger()
    undo.callback(_restore_logging, list(root.handlers), root.level, root.manager.disable)
    undo.callback(_restore_signals, {n: signal.getsignal(n) for n in signal.Signals})
    undo.callback(setattr, sys, "excepthook", sys.excepthook)  # init_process_group wraps it
    undo.callback(gc.set_threshold, *gc.get_threshold())
    if gc.get_threshold()[0]:
        gc.set_threshold(200_000)  # importing makes millions of objects, and hardly any garbage
    if is_verbose():
        return
    filters.insert(0, _WARNING_FILTER)
    for logger in map(logging.getLogger, _LOGS):
        logger.addFilter(_is_unlisted)
        undo.callback(logger.removeFilter, _is_unlisted)
    is_watched = os.isatty(2) and os.environ.get("RANK", "0") == "0"
    if not is_watched and "HF_HUB_DISABLE_PROGRESS_BARS" not in os.environ:
        undo.enter_context(_without_progress_bars())


def _is_unlisted(record: logging.LogRecord) -> bool:
    return not _LOG_PATTERNS[record.name].match(record.getMessage())


def _restore_logging(handlers: list[logging.Handler], level: int, disabled: int) -> None:
    root = logging.getLogger()
    root.handlers = handlers  # a library's `logging.warning(...)` adds one
    if (root.level, root.manager.disable) != (level, disabled):  # setting them visits every logger
        root.setLevel(level)
        logging.disable(disabled)


def _restore_signals(handlers: dict[signal.Signals, Any]) -> None:
    if threading.current_thread() is threading.main_thread():
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) != handler:
                signal.signal(number, handler)


@contextlib.contextmanager
def _without_progress_bars() -> Iterator[None]:
    """This context manager switches off the Hugging Face Hub's and transformers' progress bars.

    transformers copies the Hub's switch when it is imported, which may happen inside.
    """
    from huggingface_hub.utils.tqdm import progress_bar_states

    def switch_transformers(is_on: bool) -> None:
        module = sys.modules.get("transformers.utils.logging")
        if module is None:
            return
        if is_on:
            module.enable_progress_bar()
        else:
            module.disable_progress_bar()

    hub_states = dict(progress_bar_states)
    loaded = sys.modules.get("transformers.utils.logging")
    was_on = loaded.is_progress_bar_enabled() if loaded else hub_states.get("_global", True)
    switch_transformers(False)
    progress_bar_states["_global"] = False
    try:
        yield
    finally:
        switch_transformers(was_on)
        progress_bar_states.clear()
        progress_bar_states.update(hub_states)
