"""How the trainer's weights reach the rollout engine."""
