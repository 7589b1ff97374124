from megarl.compat import startup

startup.skip_unused_imports()  # or the oracle would run Qwen3.5 on flash-linear-attention
