"""Generation: the pool of groups, the step loop and the vLLM engine."""
