"""megarl's engine with its GPU arguments, on the pretend H100 of tests/support/pretend_h100."""
