"""The table of LLaMA-Factory's own keys. It also takes transformers' TrainingArguments, which `train` has too."""

from mnlaunch.check.importing.tools.common import same_names
from mnlaunch.check.importing.tools.config import OtherKeys

# LLaMA-Factory's keys, each with the job key that means the same.
SAME = {
    **same_names("model_name_or_path model_revision trust_remote_code"),
    "cutoff_len": "train.max_length",
    "preprocessing_num_workers": "train.dataset_num_proc",
    "streaming": "train.dataset_streaming",
    "moe_aux_loss_coef": "train.router_aux_loss_coef",
    "early_stopping_steps": "train.early_stopping_patience",
}
SAME_WITH_LORA = {"lora_rank": "train.lora_r", **same_names("lora_alpha lora_dropout use_rslora use_dora")}
SAME_WITH_DPO = {
    "pref_beta": "train.beta",
    "dpo_label_smoothing": "train.label_smoothing",
    "ld_alpha": "train.ld_alpha",
}

# The options of TrainingArguments that are copied under their own names.
TRAINER_OPTIONS = same_names(
    """
    output_dir run_name learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm num_train_epochs
    max_steps lr_scheduler_type lr_scheduler_kwargs warmup_steps optim optim_args optim_target_modules seed data_seed
    logging_strategy logging_steps logging_first_step log_level log_on_each_node disable_tqdm report_to
    save_strategy save_steps save_total_limit save_only_model save_on_each_node resume_from_checkpoint
    ignore_data_skip tf32 torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps
    dataloader_num_workers dataloader_drop_last dataloader_pin_memory dataloader_prefetch_factor
    dataloader_persistent_workers train_sampling_strategy length_column_name label_smoothing_factor
    neftune_noise_alpha full_determinism include_num_input_tokens_seen accelerator_config ddp_timeout
    push_to_hub hub_model_id hub_strategy hub_private_repo hub_always_push hub_revision
    """
)
EVALUATION_OPTIONS = same_names(
    """
    eval_strategy eval_steps eval_delay eval_on_start eval_accumulation_steps per_device_eval_batch_size
    load_best_model_at_end metric_for_best_model greater_is_better
    """
)

# Where the default of LLaMA-Factory, or of transformers under it, is not TRL's.
DEFAULTS = {
    "train.max_length": 2048,
    "train.learning_rate": 5e-5,
    "train.num_train_epochs": 3,
    "train.lr_scheduler_type": "linear",
    "train.activation_checkpointing": True,
}
DEFAULT_MICRO = 8
DEFAULT_LORA_RANK = 8

ATTENTION = {
    "auto": None,
    "disabled": "eager",
    "sdpa": "sdpa",
    "fa2": "flash_attention_2",
    "fa3": "flash_attention_3",
    "true": "flash_attention_2",
    "false": None,
}
DPO_LOSSES = ("sigmoid", "hinge", "ipo")
# The DeepSpeed configs among its examples, each with its ZeRO stage and offload.
DEEPSPEED_PRESETS = {
    "ds_z0_config.json": (0, "none"),
    "ds_z2_config.json": (2, "none"),
    "ds_z2_offload_config.json": (2, "optimizer"),
    "ds_z3_config.json": (3, "none"),
    "ds_z3_offload_config.json": (3, "all"),
}

OTHERS = OtherKeys.of(
    harmless="""
        do_eval plot_loss overwrite_cache preprocessing_batch_size buffer_size cache_dir low_cpu_mem_usage
        use_fast_tokenizer enable_liger_kernel use_unsloth use_unsloth_gc use_v1_kernels use_reentrant_gc
        gradient_checkpointing_kwargs print_param_status include_effective_tokens_per_second data_shared_file_system
        ddp_find_unused_parameters ddp_backend ddp_bucket_cap_mb local_rank remove_unused_columns offload_folder
        quantization_device_map fsdp_transformer_layer_cls_to_wrap upcast_layernorm upcast_lmhead_output
        video_max_pixels video_min_pixels video_fps video_maxlen resize_vocab
        """,
    lost={
        "the job keeps the optimizer's state in fp32": "pure_bf16",
        "the job's optimizer is train.optim, which is AdamW by default": """
            use_galore galore_target galore_rank galore_update_interval galore_scale galore_proj_type galore_layerwise
            use_apollo apollo_target apollo_rank apollo_update_interval apollo_scale apollo_scale_type apollo_layerwise
            use_badam badam_mode badam_switch_mode badam_switch_interval badam_update_ratio badam_verbose
            use_adam_mini use_muon""",
        "the job's adapter is plain LoRA, with one learning rate": """
            loraplus_lr_ratio loraplus_lr_embedding pissa_init pissa_iter pissa_convert""",
        "the job's loss is plain cross-entropy": "use_asft_loss asft_alpha use_eaft_loss eaft_alpha",
        "the job's reference is the model that it starts from": """
            ref_model ref_model_adapters ref_model_quantization_bit""",
        "the job trains the model as its config describes it": """
            rope_scaling shift_attn mixture_of_depths use_llama_pro train_from_scratch""",
        "the job trains in bf16, fp16 or fp32": "fp8 fp8_backend fp8_enable_fsdp_float8_all_gather",
        "the job's `parallel` section says how the model is split": """
            use_mca use_megatron_bridge use_hyper_parallel use_kt kt_config kt_cpu_activation kt_weight_path
            tensor_model_parallel_size pipeline_model_parallel_size expert_model_parallel_size""",
        "the job's `cluster` section states its nodes": "ray_num_workers ray_init_kwargs resources_per_worker",
        "the job evaluates the loss alone": "do_predict predict_with_generate compute_accuracy",
        "the job evaluates on all its evaluation rows together": "eval_on_each_dataset",
        "the job tokenizes its data sets itself": "tokenized_path",
        "the chat template decides that": "tool_format enable_thinking preserve_thinking",
        "the model's own processor decides an image's least size": "image_min_pixels",
    },
)
