"""With `rollout.agent`, a user's program calls the policy through an HTTP endpoint.

The endpoint runs on the background loop of each engine replica's first rank, and hands requests to
the rollout loop.
"""
