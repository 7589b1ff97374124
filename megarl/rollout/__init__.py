"""Generation: the scheduler of groups, the step loop and the vLLM engine."""
