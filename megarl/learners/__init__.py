"""The training methods. Each turns a batch into updates by calling `ModelChunk`."""
