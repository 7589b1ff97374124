"""Translates the keys of verl's that act together, with one function for each group of keys.

A rule gets verl's keys and megarl's settings so far, and returns further settings. Later rules
read what earlier ones have set.
"""

from megarl.verl.rules import correction, distillation, objective, rewards, training

RULES = (
    objective.kl_penalties,
    objective.policy_loss,
    distillation.distillation,
    objective.advantage,
    objective.critic,
    correction.importance_weights,
    correction.rejection_sampling,
    rewards.group_filter,
    training.overlong_prompts,
    rewards.reward_function,
    rewards.reward_model,
    rewards.overlong_penalty,
    training.lora,
    training.optimizer,
    training.expert_balancing,
    training.memory,
    training.host_optimizer,
    training.dtype,
    training.partial_rollout,
    training.duration,
    training.resume,
    training.trackers,
    training.output_folder,
)
