"""The table of Axolotl's keys. Those that need arithmetic or depend on each other are read in `axolotl.py`."""

from mnlaunch.check.importing.tools.common import same_names
from mnlaunch.check.importing.tools.config import OtherKeys

# Axolotl's keys, each with the job key that means the same.
SAME = {
    "base_model": "train.model_name_or_path",
    "revision_of_model": "train.model_revision",
    "model_revision": "train.model_revision",
    **same_names("trust_remote_code output_dir learning_rate max_steps"),
    "num_epochs": "train.num_train_epochs",
    "sequence_len": "train.max_length",
    "optimizer": "train.optim",
    "lr_scheduler": "train.lr_scheduler_type",
    "noisy_embedding_alpha": "train.neftune_noise_alpha",
    "dataset_processes": "train.dataset_num_proc",
    **same_names(
        """
        lr_scheduler_kwargs weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm optim_target_modules seed
        neftune_noise_alpha logging_steps save_total_limit save_only_model resume_from_checkpoint
        dataset_num_proc dataloader_num_workers dataloader_pin_memory dataloader_prefetch_factor dataloader_drop_last
        pad_to_multiple_of accelerator_config ddp_timeout torch_empty_cache_steps
        """
    ),
}
SAME_WITH_EVALUATION = {
    "eval_batch_size": "train.per_device_eval_batch_size",
    **same_names("load_best_model_at_end metric_for_best_model greater_is_better early_stopping_patience"),
}
SAME_WITH_LORA = {
    "peft_use_dora": "train.use_dora",
    "peft_use_rslora": "train.use_rslora",
    **same_names("lora_r lora_alpha lora_dropout lora_modules_to_save lora_target_parameters"),
}
SAME_WITH_DPO = {
    "dpo_beta": "train.beta",
    "rl_beta": "train.beta",
    "dpo_loss_type": "train.loss_type",
    "dpo_loss_weights": "train.loss_weights",
    "dpo_label_smoothing": "train.label_smoothing",
    "dpo_use_weighting": "train.use_weighting",
    "precompute_ref_log_probs": "train.precompute_ref_log_probs",
}

# Where Axolotl's default is not TRL's.
DEFAULTS = {
    "train.output_dir": "model-out",
    "train.max_length": 512,
    "train.num_train_epochs": 1,
    "train.lr_scheduler_type": "cosine",
    "train.optim": "adamw_torch_fused",
    "train.activation_checkpointing": False,
    "train.save_total_limit": 4,
}

# Each tracker: its name in `report_to`, the keys that turn it on, and its settings with their job keys.
TRACKERS = {
    "wandb": (
        ("use_wandb", "wandb_project"),
        {
            "wandb_name": "train.run_name",
            "wandb_project": "env.WANDB_PROJECT",
            "wandb_entity": "env.WANDB_ENTITY",
            "wandb_mode": "env.WANDB_MODE",
            "wandb_watch": "env.WANDB_WATCH",
            "wandb_log_model": "env.WANDB_LOG_MODEL",
            "wandb_run_id": "env.WANDB_RUN_ID",
        },
    ),
    "mlflow": (
        ("use_mlflow", "mlflow_experiment_name"),
        {
            "mlflow_run_name": "train.run_name",
            "mlflow_tracking_uri": "env.MLFLOW_TRACKING_URI",
            "mlflow_experiment_name": "env.MLFLOW_EXPERIMENT_NAME",
            "hf_mlflow_log_artifacts": "env.HF_MLFLOW_LOG_ARTIFACTS",
        },
    ),
    "tensorboard": (("use_tensorboard",), {}),
    "comet_ml": (
        ("use_comet", "comet_project_name"),
        {"comet_project_name": "env.COMET_PROJECT_NAME", "comet_workspace": "env.COMET_WORKSPACE"},
    ),
    "trackio": (
        ("use_trackio", "trackio_project_name"),
        {
            "trackio_project_name": "train.project",
            "trackio_run_name": "train.run_name",
            "trackio_space_id": "train.trackio_space_id",
        },
    ),
    "swanlab": (
        ("use_swanlab", "swanlab_project"),
        {
            "swanlab_project": "env.SWANLAB_PROJECT",
            "swanlab_experiment_name": "train.run_name",
            "swanlab_mode": "env.SWANLAB_MODE",
        },
    ),
}

# End and padding tokens that jobs name because their model has them. Any other is added to the tokenizer.
TOKENS_OF_MODELS = (
    "</s>",
    "<unk>",
    "<eos>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|finetune_right_pad_id|>",
)
# The older switches for `attn_implementation`.
ATTENTION_SWITCHES = {
    "flash_attention": "flash_attention_2",
    "flex_attention": "flex_attention",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
# The plugins that only swap in kernels or report, by their package under axolotl.integrations.
HARMLESS_PLUGINS = ("liger", "cut_cross_entropy", "kernels", "swanlab")
# The DeepSpeed configs that `axolotl fetch` gives, each with its ZeRO stage and offload.
DEEPSPEED_PRESETS = {
    "zero1.json": (1, "none"),
    "zero1_torch_compile.json": (1, "none"),
    "zero2.json": (2, "optimizer"),
    "zero2_torch_compile.json": (2, "optimizer"),
    "zero3.json": (3, "none"),
    "zero3_bf16.json": (3, "none"),
    "zero3_bf16_cpuoffload_all.json": (3, "all"),
    "zero3_bf16_cpuoffload_params.json": (3, "all"),
}

OTHERS = OtherKeys.of(
    harmless="""
        strict debug model_type type_of_model tokenizer_type processor_type tokenizer_use_fast dataset_prepared_path
        dataset_keep_in_memory pad_to_sequence_len remove_unused_columns skip_prepare_dataset local_rank ddp device_map
        ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers low_cpu_mem_usage save_safetensors
        gradient_checkpointing_kwargs auto_resume_from_checkpoints hf_use_auth_token base_model_ignore_patterns
        experimental_skip_move_to_device qlora_sharded_model_loading lora_on_cpu gpu_memory_limit max_memory gc_steps
        fsdp_version fsdp_final_state_dict_type heads_k_stride ring_attn_func deepcompile layer_offloading
        liger_rope liger_rms_norm liger_rms_norm_gated liger_layer_norm liger_glu_activation liger_swiglu
        liger_cross_entropy liger_fused_linear_cross_entropy cut_cross_entropy chunked_cross_entropy
        chunked_cross_entropy_num_chunks lora_mlp_kernel lora_qkv_kernel lora_o_kernel lora_embedding_kernel
        flash_attn_cross_entropy flash_attn_rms_norm flash_attn_fuse_mlp flash_attn_fuse_qkv flash_optimum
        xformers_attention sage_attention flex_attn_compile_kwargs fused_attn_kernel gemma4_hybrid_attn_impl
        use_kernels use_scattermoe use_sonicmoe experts_implementation tiled_mlp tiled_mlp_num_shards
        dpo_use_liger_kernel dpo_padding_free batch_flattening lora_fan_in_fan_out sample_packing_group_size
        sample_packing_bin_size sample_packing_eff_est streaming_multipack_buffer_size pretrain_multipack_buffer_size
        include_tokens_per_second include_tkps eval_table_size eval_max_new_tokens save_first_step
        """,
    lost={
        "mnlaunch's guard stops a run whose loss is not finite, and has no threshold": """
            loss_watchdog_threshold loss_watchdog_patience""",
        "the job takes the config and the tokenizer of base_model": """
            base_model_config cls_model_config tokenizer_config tokenizer_legacy tokenizer_use_mistral_common
            added_tokens_overrides""",
        "the job's adapter is plain LoRA, with one rank and one learning rate": """
            peft peft_init_lora_weights peft_layers_to_transform peft_layers_pattern peft_layer_replication
            peft_trainable_token_indices lora_rank_pattern lora_alpha_pattern lora_exclude_modules loraplus_lr_ratio
            loraplus_lr_embedding relora relora_steps relora_prune_ratio relora_cpu_offload""",
        "the job has one learning rate, on one of transformers' schedules": """
            embedding_lr embedding_lr_scale lr_groups lr_quadratic_warmup cosine_constant_lr_ratio lr_div_factor
            jagged_restart_steps jagged_restart_warmup_steps jagged_restart_anneal_steps""",
        "the job does not quantize in that way": """
            qat quantization fp8 fp8_enable_fsdp_float8_all_gather quantize_moe_experts model_quantization_config
            model_quantization_config_kwargs use_onebitllms gptq""",
        "the job trains the same layers at every step": "lisa_n_layers lisa_step_interval lisa_layers_attribute",
        "the job trains on every row": "dataset_exact_deduplication min_sample_len dataset_shard_num dataset_shard_idx",
        "the job shuffles its rows": "curriculum_sampling sample_packing_sequentially",
        "the job starts from the model's weights": "reinit_weights fix_untrained_tokens",
        "the embeddings grow only by train.special_tokens": "resize_token_embeddings_to_32x shrink_embeddings",
        "the job's loss is plain cross-entropy": "use_eaft eaft_alpha eaft_k",
        "the job evaluates the loss alone": "do_causal_lm_eval eval_causal_lm_metrics do_bench_eval",
        "the job answers the prompts that you list in train.sample_prompts": "generate_samples",
        "the job's `cluster` section states its nodes": "use_ray ray_num_workers resources_per_worker",
        "the job splits experts with parallel.tp": "expert_parallel_size",
        "the model's own processor decides an image's size": "image_size image_resize_algorithm",
    },
)
