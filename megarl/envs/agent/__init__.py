"""With `rollout.agent`, a user's program calls the policy through an OpenAI-compatible endpoint.

The endpoint runs on the background loop of each replica's leader, and hands calls to the step loop.
"""
