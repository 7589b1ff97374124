"""Lists the keys of verl's that can change the result, with what each becomes in megarl.

A `*` in a key matches any text.
"""

from typing import Any

ACTOR = "actor_rollout_ref.actor."
ROLLOUT = "actor_rollout_ref.rollout."
MODEL = "actor_rollout_ref.model."
MEGATRON = ACTOR + "megatron."
FSDP = ACTOR + "fsdp_config."
OPTIM = ACTOR + "optim."
TRANSFORMER = MEGATRON + "override_transformer_config."
OVERLONG = "reward_model.reward_kwargs.overlong_buffer_cfg."
RECIPE_OVERLONG = "reward_model.overlong_buffer."  # of the DAPO recipe's own trainer
CORRECTION = "algorithm.rollout_correction."
FILTER = "algorithm.filter_groups."
DISTILL = "distillation.distillation_loss."
TEACHERS = "distillation.teacher_models."
TEACHER = TEACHERS + "teacher_model."
REWARD_MODEL_PATHS = ("reward_model.model_path", "reward_model.model.path")

# verl and megarl spell these alike, so they do not show that a file is a recipe of megarl's.
SAME_IN_BOTH = (
    *("data.train_files", "data.val_files", "data.prompt_key", "data.image_key", "data.shuffle"),
    *("data.max_prompt_length", "algorithm.gamma", "algorithm.lam", "critic.grad_clip"),
    "trainer.profile_steps",
)

# Other releases' names for a key or a section, with the one that the tables use.
SPELLINGS = {
    "reward.custom_reward_function.": "custom_reward_function.",
    "reward.reward_manager.name": "reward_model.reward_manager",
    "reward.reward_manager.": "reward_model.manager.",
    "reward.reward_kwargs.": "reward_model.reward_kwargs.",
    "reward.reward_model.": "reward_model.",
    "reward.sandbox_fusion.": "sandbox_fusion.",
    "reward_model.sandbox_fusion.": "sandbox_fusion.",
    "reward.num_workers": "reward_model.num_workers",
    "algorithm.rollout_is": CORRECTION + "rollout_is",
    ACTOR + "policy_loss.rollout_correction.": CORRECTION,
    ACTOR + "router_replay.": MEGATRON + "router_replay.",
    MODEL + "override_config.model_config.": MODEL + "override_config.",
    "distillation.teacher_model.": TEACHER,
}

# Each of these has a key of megarl's with the same meaning.
RENAMED = {
    MODEL + "path": "model.path",
    MODEL + "enable_gradient_checkpointing": "actor.recompute",
    MODEL + "lora_adapter_path": "model.lora.adapter",
    "data.train_batch_size": "data.batch_size",
    **{f"data.mm_processor_kwargs.{n}": f"model.vision.{n}" for n in ("min_pixels", "max_pixels")},
    "data.max_response_length": "rollout.max_response_length",
    ROLLOUT + "response_length": "rollout.max_response_length",
    ROLLOUT + "prompt_length": "data.max_prompt_length",
    **{ROLLOUT + name: f"rollout.{name}" for name in ("n", "temperature", "top_k", "top_p")},
    **{
        f"{ROLLOUT}val_kwargs.{name}": f"rollout.val_{name}"
        for name in ("n", "temperature", "top_k", "top_p")
    },
    ROLLOUT + "tensor_model_parallel_size": "rollout.tensor_parallel",
    ROLLOUT + "calculate_log_probs": "rollout.calculate_log_probs",
    ROLLOUT + "free_cache_engine": "rollout.sleep",
    ROLLOUT + "max_model_len": "rollout.max_total_length",
    ROLLOUT + "full_determinism": "rollout.deterministic",
    MEGATRON + "tensor_model_parallel_size": "actor.tensor_parallel",
    MEGATRON + "pipeline_model_parallel_size": "actor.pipeline_parallel",
    MEGATRON + "virtual_pipeline_model_parallel_size": "actor.virtual_pipeline",
    MEGATRON + "context_parallel_size": "actor.context_parallel",
    MEGATRON + "expert_model_parallel_size": "actor.expert_parallel",
    TRANSFORMER + "moe_z_loss_coeff": "actor.moe_z_coef",
    **dict.fromkeys(
        (MEGATRON + "seed", FSDP + "seed", ROLLOUT + "seed", "data.seed"), "trainer.seed"
    ),
    ACTOR + "ppo_mini_batch_size": "actor.mini_batch_size",
    ACTOR + "ppo_epochs": "actor.epochs",
    ACTOR + "ppo_max_token_len_per_gpu": "actor.max_tokens_per_microbatch",
    OPTIM + "lr": "actor.lr",
    OPTIM + "lr_warmup_steps_ratio": "actor.warmup_ratio",
    OPTIM + "min_lr_ratio": "actor.min_lr_ratio",
    OPTIM + "weight_decay": "actor.weight_decay",
    OPTIM + "clip_grad": "actor.grad_clip",
    OPTIM + "override_optimizer_config.eps": "actor.adam_eps",
    OPTIM + "override_optimizer_config.adam_eps": "actor.adam_eps",
    OPTIM + "betas": "actor.adam_betas",
    **{
        f"{prefix}{name}": f"{section}.lr_schedule"
        for prefix, section in ((OPTIM, "actor"), ("critic.optim.", "critic"))
        for name in ("lr_decay_style", "lr_scheduler_type", "warmup_style")
    },
    ACTOR + "grad_clip": "actor.grad_clip",
    ACTOR + "clip_ratio_c": "algorithm.clip_dual",
    ACTOR + "loss_agg_mode": "algorithm.aggregation",
    ACTOR + "entropy_coeff": "algorithm.entropy_coef",
    FILTER + "enable": "algorithm.filter_groups",
    "critic.optim.lr": "critic.lr",
    "critic.optim.lr_warmup_steps_ratio": "critic.lr_warmup_ratio",
    "critic.optim.weight_decay": "critic.weight_decay",
    "critic.optim.clip_grad": "critic.grad_clip",
    "critic.cliprange_value": "critic.clip_value",
    "trainer.total_training_steps": "trainer.steps",
    "trainer.val_before_train": "trainer.eval_at_start",
    "trainer.default_local_dir": "trainer.output_dir",
    "trainer.max_actor_ckpt_to_keep": "trainer.keep_checkpoints",
    "trainer.project_name": "trainer.project",
    "global_profiler.steps": "trainer.profile_steps",
    "actor_rollout_ref.nccl_timeout": "trainer.timeout_s",
}

# Any name under the first goes under the second.
PASSED_ON = {
    "data.apply_chat_template_kwargs.": "data.chat_template_kwargs.",
    MODEL + "override_config.": "model.overrides.",
    ROLLOUT + "engine_kwargs.vllm.": "rollout.engine_kwargs.",
}

# These count steps, and switch themselves off with -1.
COUNTS = {
    "trainer.save_freq": "trainer.save_every",
    "trainer.test_freq": "trainer.eval_every",
    OPTIM + "lr_warmup_steps": "actor.warmup_steps",
    "critic.optim.lr_warmup_steps": "critic.lr_warmup_steps",
}

_ADVANTAGES = {name: name for name in ("grpo", "rloo", "gae")} | {
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
}
# For each value that is supported, what it sets.
CHOICES: dict[str, dict[Any, dict[str, Any]]] = {
    "algorithm.adv_estimator": {k: {"algorithm.advantage": v} for k, v in _ADVANTAGES.items()},
    ACTOR + "freeze_vision_tower": {
        frozen: {"model.vision.train": not frozen, "model.vision.optional": True}
        for frozen in (True, False)
    },
    ROLLOUT + "enforce_eager": {True: {"rollout.cuda_graphs": False}, False: {}},
    MEGATRON + "router_replay.mode": {"disabled": {}, "R3": {"actor.routing_replay": True}},
    ROLLOUT + "enable_rollout_routing_replay": {True: {}, False: {}},  # R3 implies it
    TRANSFORMER + "recompute_granularity": {
        name: {"actor.recompute": True} for name in ("full", "selective")
    },
}

DTYPES = (
    ROLLOUT + "dtype",
    MEGATRON + "dtype",
    FSDP + "dtype",
    FSDP + "mixed_precision.param_dtype",
)
OFFLOADS = (
    *(
        f"{engine}{part}_offload"
        for engine in (MEGATRON, FSDP)
        for part in ("param", "grad", "optimizer")
    ),
    FSDP + "offload_policy",
)
HOST_OPTIMIZER = OPTIM + "override_optimizer_config.optimizer_cpu_offload"
HOST_FRACTION = OPTIM + "override_optimizer_config.optimizer_offload_fraction"
ULYSSES = (ACTOR + "ulysses_sequence_parallel_size", FSDP + "ulysses_sequence_parallel_size")
# The critic shares these with the actor. Each has the actor's key, and its default in verl.
SHARED_BY_CRITIC = {
    "critic.model.path": (MODEL + "path", None),
    "critic.model.tokenizer_path": (MODEL + "path", None),
    "critic.ppo_mini_batch_size": (ACTOR + "ppo_mini_batch_size", 256),
    "critic.ppo_epochs": (ACTOR + "ppo_epochs", 1),
    "critic.loss_agg_mode": (ACTOR + "loss_agg_mode", "token-mean"),
    "critic.optim.betas": (OPTIM + "betas", [0.9, 0.999]),
    "critic.optim.min_lr_ratio": (OPTIM + "min_lr_ratio", 0.0),
}


def under(section: str, names: str) -> list[str]:
    """Return full verl config keys, by prefixing `section` to each space-separated name."""
    return [section + name for name in names.split()]


# They act together with other keys; rules/ has a rule for each group.
JOINT = (
    *DTYPES,
    *OFFLOADS,
    HOST_OPTIMIZER,
    HOST_FRACTION,
    *ULYSSES,
    *SHARED_BY_CRITIC,
    *under(ACTOR, "use_kl_loss kl_loss_coef kl_loss_type policy_loss.loss_mode tis_imp_ratio_cap"),
    *under(ACTOR, "clip_ratio clip_ratio_low clip_ratio_high loss_scale_factor"),
    *under(OPTIM, "min_lr override_optimizer_config.adam_beta[12]"),
    *under(TRANSFORMER, "moe_aux_loss_coeff moe_router_load_balancing_type"),
    *under("algorithm.", "use_kl_in_reward kl_ctrl.kl_coef kl_penalty norm_adv_by_std_in_grpo"),
    *under(FILTER, "metric max_num_gen_batches"),
    *under(CORRECTION, "rollout_is rollout_is_threshold rollout_is_batch_normalize bypass_mode"),
    *under(CORRECTION, "rollout_rs rollout_rs_threshold rollout_rs_threshold_lower loss_type"),
    *under(CORRECTION, "rollout_token_veto_threshold"),
    *under("data.", "filter_overlong_prompts truncation"),
    *under(MODEL, "lora_rank lora_alpha lora.rank lora.alpha"),
    *under(OVERLONG, "enable len penalty_factor"),
    *under(RECIPE_OVERLONG, "enable len penalty_factor"),
    *under("reward_model.", "reward_manager reward_kwargs.max_resp_len"),
    *under("custom_reward_function.", "path name reward_kwargs.*"),
    *under(ROLLOUT, "partial_rollout_max_split partial_rollout_mode rollout_threshold_rate"),
    "algorithm.partial_rollout_max_split",
    *under("distillation.", "enabled distillation_loss.*"),
    *under(TEACHERS, "*.model_path *.key"),
    "distillation.teacher_key",
    "reward_model.enable",
    *REWARD_MODEL_PATHS,
    "trainer.critic_warmup",
    "critic.enable",
    *under("trainer.", "logger experiment_name total_epochs resume_mode resume_from_path"),
)

_OFF: tuple[Any, ...] = (False,)
_UNSET: tuple[Any, ...] = ()
# Another value would change the result, in a way that megarl does not offer.
ONLY: dict[str, tuple[Any, ...]] = {
    ROLLOUT + "do_sample": (True,),
    ROLLOUT + "logprobs_mode": ("processed_logprobs",),
    ROLLOUT + "over_sample_rate": (0,),
    ROLLOUT + "repetition_penalty": (1,),
    ROLLOUT + "agent.default_agent_loop": ("single_turn_agent",),
    **dict.fromkeys(under(ROLLOUT, "ignore_eos multi_turn.enable skip_rollout"), _OFF),
    **dict.fromkeys(under(ROLLOUT, "quantization quantization_config_file"), _UNSET),
    **dict.fromkeys(under(ROLLOUT, "agent.agent_loop_* agent.custom_async_server.*"), _UNSET),
    "*.router_replay.mode": ("disabled",),
    "*.qat.enable": _OFF,
    "*.mtp.enable": _OFF,
    "*.megatron.use_dist_checkpointing": _OFF,
    "*.override_transformer_config.fp8": _UNSET,
    "*.override_config.*dropout": (0,),
    "*.override_config.*_pdrop": (0,),
    "*.override_config.moe_config.freeze_moe_router": _OFF,
    **dict.fromkeys((ACTOR + "shuffle", "critic.shuffle"), _OFF),
    "*.optim.optimizer": ("AdamW", "adam", "adamw"),
    "*.optim.total_training_steps": (-1,),
    "*.optim.lr_decay_steps": _UNSET,
    "*.optim.lr_warmup_init": (0,),
    "*.optim.num_cycles": (0.5,),
    "*.optim.weight_decay_incr_style": ("constant",),
    "*.optim.override_optimizer_config": _UNSET,
    "critic.optim.min_lr": (0,),
    "critic.loss_scale_factor": _UNSET,
    **dict.fromkeys(under("critic.model.", "lora_rank lora.rank"), (0,)),
    "critic.model.lora_adapter_path": _UNSET,
    "*.model.target_modules": ("all-linear",),
    "*.lora.target_modules": (["linear_qkv", "linear_proj", "linear_fc1", "linear_fc2"],),
    "*.exclude_modules": ([], ".*visual.*"),  # no tower gets adapters
    **dict.fromkeys(under("*.", "freeze_vision_* freeze_language_model"), _OFF),
    "data.mm_processor_kwargs*": _UNSET,
    "*.lora.type": ("lora",),
    "*.lora.dropout": (0,),
    "*.lora.lora_B_init_method": ("zero",),
    "*.lora.adapter_path": _UNSET,
    **dict.fromkeys(under("*.model.", "hf_config_path custom_chat_template external_lib"), _UNSET),
    **dict.fromkeys(
        (MODEL + "tokenizer_path", "data.tokenizer", "actor_rollout_ref.ref.model.path"), _UNSET
    ),
    "data.reward_fn_key": ("data_source",),
    "data.*_max_samples": (-1,),
    "data.video_key": ("videos",),
    "data.audio_key": ("audios",),
    **dict.fromkeys(under("data.", "custom_cls.* sampler.* datagen.* *tool*_path"), _UNSET),
    "algorithm.kl_ctrl.type": ("fixed",),
    "algorithm.use_pf_ppo": _OFF,
    "reward_model.manager.source": ("register",),
    "reward_model.reward_loop_source": ("register",),
    "sandbox_fusion.url": _UNSET,
    "skip.*.enable": _OFF,
    "trainer.val_only": _OFF,
    "trainer.v1.trainer_mode": ("sync",),
    **dict.fromkeys(under("trainer.", "default_hdfs_dir checkpoint_callback_class"), _UNSET),
    "trainer.v1.sampler.custom_sampler.*": _UNSET,
}
# The refusal of each of these adds what megarl offers.
INSTEAD = {
    ROLLOUT + "multi_turn.enable": "megarl has rollout.tools; see docs/tools.md.",
    "*.megatron.use_dist_checkpointing": "Without it, megarl reads model.path's own weights.",
    "trainer.val_only": "`megarl generate` samples and scores without training.",
    "trainer.v1.trainer_mode": "megarl has rollout.partial.mode.",
}

# What a verl job relies on where it says nothing, and megarl's default differs.
DEFAULTS: dict[str, Any] = {
    "algorithm.advantage": "gae",
    "rollout.n": 1,
    "data.batch_size": 1024,
    "data.max_prompt_length": 512,
    "data.overlong_prompts": "error",
    "rollout.max_response_length": 512,
    "actor.recompute": True,
    "trainer.epochs": 30,
    "trainer.save_every": 0,
    "trainer.keep_checkpoints": 0,
}
CRITIC_DEFAULTS = {
    "critic.lr_schedule": "constant",
    "critic.lr_warmup_steps": 0,
    "critic.lr_warmup_ratio": 0.0,
    "critic.weight_decay": 0.01,
    "critic.grad_clip": 1.0,
}
DEFAULT_MINI_BATCH = 256
