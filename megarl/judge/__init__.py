"""Serves `reward.judge`, the chat model that rewards call, with vLLM beside each engine replica."""
