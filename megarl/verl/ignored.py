"""Lists the verl config keys that megarl ignores as they cannot change the result, by reason.

A `*` matches any text. A pattern counts only for keys that keys.py lacks, so where that file
refuses to switch a feature on, the rest of the feature's section can be ignored.
"""

from megarl.verl.keys import ACTOR, FSDP, MEGATRON, MODEL, ROLLOUT, TRANSFORMER, under

IGNORED = {
    "the launcher decides the number of ranks": under("*.", "nnodes n_gpus_per_node"),
    "micro-batches are packed to actor.max_tokens_per_microbatch": [
        *under("*", "micro_batch_size* use_dynamic_bsz max_token_len_per_gpu"),
        *under("*.", "use_remove_padding pad_to_length* pad_bshd_* use_prefix_grouper"),
        *under(MEGATRON, "dynamic_context_parallel max_seqlen_per_dp_cp_rank"),
        "trainer.balance_batch",
    ],
    "the only trace is torch's, of every rank, in the steps of trainer.profile_steps": [
        *("*profiler.*", "*npu_profile.*", "trainer.profile_continuous_steps", "*_nsight_options*"),
        *under(ROLLOUT, "trace.* prometheus.* disable_log_stats moe_load_balance_metrics_interval"),
    ],
    "reference, critic and teacher are laid out and offloaded like the actor": [
        "actor_rollout_ref.ref.*",
        *under("critic.", "megatron.* fsdp.* model.fsdp_config.* ulysses_* nccl_timeout"),
        *under("critic.model.", "enable_gradient_checkpointing lora*"),
        "critic.optim.override_optimizer_config.*offload*",
        *under("distillation.teacher_models.*.", "inference.* num_replicas"),
    ],
    "a reward model runs whole in each of the reward.workers": under(
        "reward_model.", "model.* rollout.* enable_resource_pool megatron.* max_length ulysses_*"
    ),
    "it belongs to a feature that is off": [
        *under("*.", "qat qat.* mtp mtp.* router_replay.* optim.muon_* optim.lr_wsd_*"),
        *under(ACTOR, "tau_* policy_loss.*_cov_* policy_loss.ppo_kl_coef policy_loss.dro_beta"),
        *under(ROLLOUT, "multi_turn.* skip_dump_dir"),
        *under("algorithm.", "pf_ppo.* kl_ctrl.horizon kl_ctrl.target_kl"),
        *under("reward_model.", "manager.module.* reward_loop_*"),
        *("sandbox_fusion.*", "skip.*", "trainer.v1.*", "*.data_loader_seed"),
    ],
    "the model's own processor reads any number of images, and the engine gets its pixels": [
        *under("data.", "image_patch_size return_multi_modal_inputs"),
        "*.limit_images",
        *under(ROLLOUT + "engine_kwargs.vllm.", "*mm_*"),
    ],
    "the engine is vLLM in the training process, and megarl sets it up": [
        *under(ROLLOUT, "name mode gpu_memory_utilization max_num_* load_format layered_summon"),
        *under(ROLLOUT, "enable_chunked_prefill enable_prefix_caching scheduling_policy"),
        *under(ROLLOUT, "cudagraph_capture_sizes multi_stage_wake_up skip_tokenizer_init"),
        *under(ROLLOUT, "checkpoint_engine.* update_weights_bucket_megabytes layer_name_map.*"),
        *under(ROLLOUT, "engine_kwargs.sglang* engine_kwargs.trtllm* engine_kwargs.vllm"),
        *under(ROLLOUT, "engine_kwargs.vllm.swap_space disaggregation.* router_config_path"),
        *under(ROLLOUT, "agent.num_workers enable_sleep_mode"),
        "actor_rollout_ref.hybrid_engine",
    ],
    "each engine holds the whole model, over rollout.tensor_parallel ranks": under(
        ROLLOUT, "data_parallel_size expert_parallel_size pipeline_model_parallel_size"
    ),
    "weights load straight from Hugging Face files, and no model code is run": [
        "*_mbridge",
        *under("*.", "dist_checkpointing_* trust_remote_code use_shm"),
    ],
    "master weights, gradients and Adam's moments are always float32": under(
        "*.",
        "model_dtype mixed_precision.* optim.*_dtype lora.dtype *use_precision_aware_optimizer",
    ),
    "Megatron trains, and shards only the optimizer over data-parallel ranks; if the model does "
    "not fit, set actor.tensor_parallel or actor.pipeline_parallel": [
        *("model_engine", "*.strategy", FSDP + "*", ACTOR + "veomni.*", ACTOR + "torchtitan.*"),
        MEGATRON + "use_megatron_fsdp",
    ],
    "megarl deals the layers over the pipeline's stages": under(
        TRANSFORMER, "num_layers_in_*_pipeline_stage account_for_* pipeline_model_parallel_layout"
    ),
    "megarl chooses its own kernels and optimizer layout": [
        *under("*.", "use_fused_kernels fused_kernel_options.* use_torch_compile use_liger"),
        *under(
            "*.",
            "tiled_mlp.* enable_activation_offload entropy_from_logits_* entropy_checkpointing",
        ),
        *under("*.override_config.", "attn_implementation _attn_implementation use_cache"),
        *under(MEGATRON, "sequence_parallel use_distributed_optimizer expert_tensor_parallel_size"),
        *under(MEGATRON, "override_ddp_config* forward_only"),
        *under(TRANSFORMER, "*_fusion recompute_* persist_layer_norm deallocate_pipeline_outputs"),
        *under(TRANSFORMER, "attention_backend use_flash_attn *overlap* sequence_parallel"),
        *under(TRANSFORMER, "moe_*dispatcher* moe_router_dtype moe_grouped_gemm moe_enable_deepep"),
        *under("*.optim.", "optimizer_impl use_layer_wise_distributed_optimizer"),
        *under("*.optim.override_optimizer_config.", "*offload* overlap_* fused foreach"),
        *under(MODEL + "lora.", "merge a2a_experimental dropout_position"),
    ],
    "adapters start as in PEFT, with no effect on the model": [MODEL + "lora.lora_A_init_method"],
    "the learning rate follows from the step, and warm-up begins above 0": under(
        "*.optim.", "zero_indexed_step use_checkpoint_opt_param_scheduler"
    ),
    "validation samples at val_kwargs.temperature, as in verl": [ROLLOUT + "val_kwargs.do_sample"],
    "rows are read once, and drawn as the step needs them": [
        *under("data.", "return_* *_workers val_batch_size gen_batch_size validation_shuffle"),
        *("algorithm.filter_groups.max_inflight_gen_batches", "*.rollout_n"),
    ],
    "rewards run beside decoding, in reward.workers processes for each engine": under(
        "reward_model.", "num_workers launch_reward_fn_async use_reward_loop"
    ),
    "a checkpoint always holds all that a resume needs, and `megarl export` makes a model of it": [
        *under("*.", "checkpoint.* dist_ckpt_* distrib_optim_*"),
        *under("trainer.", "max_critic_ckpt_to_keep del_local_ckpt_after_load esi_redundant_time"),
    ],
    "use trainer.dump_samples, metrics.jsonl and megarl report": [
        *under("trainer.", "log_val_generations rollout_data_dir validation_data_dir"),
        *under(ACTOR, "calculate_entropy calculate_sum_pi_squared"),
        "reward_model.*overlong_buffer*.log",
    ],
    "there is no Ray and no Hydra, and the device is found": [
        *("ray_*", "transfer_queue.*", "hydra.*", "*._target_"),
        *under("trainer.", "device ray_* use_v1 use_legacy_worker_impl"),
    ],
}
