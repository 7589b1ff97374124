"""Mends the configs of families without a file, where vLLM reads them unlike transformers."""

from typing import Any


def adjustments(hf: Any) -> dict[str, Any]:
    """Return the entries of config.json with which vLLM computes what transformers does."""
    if hf.model_type in ("cohere2", "cohere2_moe") and hf.sliding_window:
        return {"sliding_window": hf.sliding_window - 1}  # vLLM adds the token itself
    if hf.model_type in ("lfm2", "lfm2_moe"):  # transformers has dropped these two names
        return {name: hf.hidden_size for name in ("conv_dim", "block_dim") if not hasattr(hf, name)}
    return {}
