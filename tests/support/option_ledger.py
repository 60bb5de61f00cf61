"""Every option of the trainers, and every argument of Trainer: compared with one process, without effect, or refused.

tests/training/test_option_ledger.py fails on one that is missing here. The sweep in option_sweep.py runs each entry of
VARIATIONS, and each value in NO_EFFECT, so an option is listed only by giving the values with which it is tried.
"""

from dataclasses import dataclass, field

SFT, DPO, PLAIN = "sft", "dpo", "plain"  # TRL's two trainers, and transformers' own with a language model
TRL = (SFT, DPO)


@dataclass(frozen=True, eq=False)
class Variation:
    """A change to the sweep's base case.

    Attributes:
        sets: The options that it is about. They must change what one process gives.
        given: Other options, which those need. `form` is the kind of rows, and `wide` a model that can be quantized.
        kinds: The trainers that have them.
        without: Options with which it cannot be combined.
    """

    sets: dict
    given: dict = field(default_factory=dict)
    kinds: tuple = (SFT, DPO, PLAIN)
    without: tuple = ()

    @property
    def options(self):
        return self.given | self.sets


def argument(name, given=None, kinds=(SFT, DPO, PLAIN), without=()):
    """An argument of the trainer. scripts/any_options.py has the value that it gets."""
    return Variation({f"Trainer.{name}": True}, given or {}, kinds, without)


LORA = {"use_peft": True, "lora_dropout": 0.0, "lora_target_modules": ["q_proj", "o_proj", "down_proj"]}
# In one process on a CPU, an evaluation makes bitsandbytes repack its weights for inference.
WIDE = {**LORA, "wide": True, "eval_strategy": "no"}
NF4 = {**WIDE, "load_in_4bit": True}
SAVES = {"save_strategy": "steps", "save_steps": 2}
BEST = {**SAVES, "load_best_model_at_end": True}
RESUMED = {**SAVES, "resume_from_checkpoint": "checkpoint-2"}
METRICS = {"Trainer.compute_metrics": True}
PACKED = {"packing": True, "max_length": 32}
SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2}
PERSISTENT = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
ADAM = {"optim": "adamw_torch"}
OWN_OPTIMIZER = ("optim", "adam_beta1", "adam_beta2")
# With these, stock does not resume where it stopped, so there is nothing to compare with.
NOT_RESUMED = ("train_sampling_strategy", "sync_ref_model", "dataset_streaming", "load_best_model_at_end")
EVALUATIONS = ("eval_steps", "eval_delay", "eval_on_start", "eval_packing", "per_device_eval_batch_size")
NOT_QUANTIZED = ("use_dora", "lora_modules_to_save", "model_init_kwargs", *EVALUATIONS)
# mnlaunch also logs at each evaluation and at the last step, so these must fall on logged steps.
OFF_THE_LOG = ("eval_steps", "Trainer.callbacks", "num_train_epochs", "resume_from_checkpoint", "dataset_streaming")
EVERY_SECOND = {"logging_steps": 2, "max_steps": 4, "eval_strategy": "steps"}

VARIATIONS = [
    # The length of the training, and its optimizer
    Variation({"max_steps": 5}),
    Variation({"num_train_epochs": 2}, {"max_steps": -1}, without=("dataset_streaming",)),
    Variation({"learning_rate": 1e-3}),
    Variation({"weight_decay": 0.9}),
    Variation({"max_grad_norm": 0.0}, without=("optim",)),
    Variation({"adam_beta1": 0.5}, ADAM),
    Variation({"adam_beta2": 0.8}, ADAM),
    Variation({"adam_epsilon": 1e-3}, ADAM),
    Variation({"optim": "sgd"}),
    Variation({"optim_args": "momentum=0.9,nesterov=true"}, {"optim": "sgd"}),
    Variation({"optim": "adagrad", "optim_args": "eps=1e-4"}),
    Variation({"optim": "rmsprop", "optim_args": "eps=1e-3,centered=true"}),
    Variation({"warmup_steps": 2}),
    Variation({"warmup_steps": 0.3}),
    Variation({"lr_scheduler_type": "cosine"}),
    Variation({"lr_scheduler_type": "constant"}),
    Variation({"lr_scheduler_kwargs": {"power": 3.0}}, {"lr_scheduler_type": "polynomial"}),
    Variation({"lr_scheduler_kwargs": {"min_lr": 9e-4}}, {"lr_scheduler_type": "cosine_with_min_lr"}),
    Variation(
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.9}},
        {"eval_steps": 1},
        without=("label_names", "resume_from_checkpoint", "Trainer.optimizers"),
    ),
    # The rows, and their order
    Variation({"seed": 7}),
    Variation({"data_seed": 3}, without=("train_sampling_strategy",)),
    Variation({"train_sampling_strategy": "sequential"}),
    Variation({"train_sampling_strategy": "batch_rebalance"}, kinds=(SFT, PLAIN)),
    Variation({"train_sampling_strategy": "group_by_length"}, kinds=(SFT, PLAIN)),
    Variation({"train_sampling_strategy": "group_by_length"}, PERSISTENT, (SFT, PLAIN)),
    Variation(
        {"length_column_name": "size"},
        {"train_sampling_strategy": "group_by_length", "remove_unused_columns": False},
        (PLAIN,),
    ),
    Variation({"remove_unused_columns": False}, {"Trainer.data_collator": True}, (PLAIN,)),
    Variation({"dataloader_drop_last": True}, without=("packing",)),
    Variation({"dataset_streaming": True}, without=("shuffle_dataset", "packing", "precompute_ref_log_probs")),
    Variation({"shuffle_dataset": True}, kinds=(SFT,)),
    Variation({"dataset_text_field": "story"}, {"form": "renamed"}, (SFT,)),
    Variation({"max_length": 16}, kinds=TRL),
    Variation({"truncation_mode": "keep_end"}, {"max_length": 16}, TRL, without=("packing",)),
    Variation({"eos_token": "<unk>"}, {"form": "text"}, (SFT,)),
    Variation({"chat_template_path": "template.jinja"}, {"form": "chat"}, (SFT,), without=("assistant_only_loss",)),
    Variation({"assistant_only_loss": True}, {"form": "chat"}, (SFT,), without=("max_length",)),
    Variation({"completion_only_loss": False}, {"form": "completion"}, (SFT,)),
    Variation({"packing": True}, {"max_length": 32}, (SFT,)),
    Variation({"packing_strategy": "wrapped"}, PACKED, (SFT,)),
    Variation({"eval_packing": False}, PACKED, (SFT,)),
    Variation(
        {"dataset_kwargs": {"skip_prepare_dataset": True}},
        {"form": "text", "Trainer.data_collator": True, "remove_unused_columns": False},
        (SFT,),
        without=("packing", "padding_free", "train_sampling_strategy", "Trainer.formatting_func"),
    ),
    # The loss
    Variation({"label_smoothing_factor": 0.1}, kinds=(SFT, PLAIN), without=("Trainer.compute_loss_func",)),
    Variation({"loss_type": "dft"}, kinds=(SFT,), without=("Trainer.compute_loss_func",)),
    Variation({"label_names": []}, kinds=(PLAIN,), without=("load_best_model_at_end", *METRICS)),
    Variation(
        {"neftune_noise_alpha": 5.0},
        {"pad_to_multiple_of": 32},
        (SFT,),
        ("padding_free", "packing", "Trainer.data_collator"),
    ),
    Variation({"beta": 0.5}, kinds=(DPO,)),
    Variation({"loss_type": ["ipo"]}, kinds=(DPO,)),
    Variation({"loss_weights": [0.3, 2.0]}, {"loss_type": ["hinge", "sigmoid_norm"]}, (DPO,)),
    Variation({"label_smoothing": 0.2}, {"loss_type": ["robust"]}, (DPO,)),
    Variation({"discopop_tau": 0.5}, {"loss_type": ["discopop"]}, (DPO,)),
    Variation({"ld_alpha": 0.4}, kinds=(DPO,)),
    Variation({"use_weighting": True}, kinds=(DPO,)),
    Variation({"f_divergence_type": "js_divergence"}, kinds=(DPO,)),
    Variation({"f_alpha_divergence_coef": 0.2}, {"f_divergence_type": "alpha_divergence"}, (DPO,)),
    Variation(SYNCED, kinds=(DPO,), without=("Trainer.ref_model",)),
    Variation({"ref_model_mixup_alpha": 0.2}, SYNCED, (DPO,), without=("Trainer.ref_model",)),
    # The model. Dropout draws other masks than one process does, so it is compared where it drops everything.
    Variation({"model_init_kwargs": {"rms_norm_eps": 0.1}}, kinds=TRL),
    Variation({"use_peft": True}, {"lora_dropout": 0.0}, TRL),
    Variation({"lora_target_modules": "all-linear"}, {"use_peft": True, "lora_dropout": 0.0}, TRL),
    Variation({"lora_r": 3}, LORA, TRL),
    Variation({"lora_alpha": 5}, LORA, TRL),
    Variation({"use_rslora": True}, LORA, TRL),
    Variation({"use_dora": True}, LORA, TRL),
    Variation({"lora_modules_to_save": ["norm"]}, LORA, TRL),
    Variation({"lora_dropout": 1.0}, {**LORA, "lora_modules_to_save": ["norm"]}, (SFT,), ("use_dora",)),
    Variation(
        {"disable_dropout": False},
        {**LORA, "lora_modules_to_save": ["norm"], "lora_dropout": 1.0},
        (DPO,),
        ("use_dora",),
    ),
    Variation({"load_in_4bit": True}, WIDE, (SFT,), NOT_QUANTIZED),
    Variation({"bnb_4bit_quant_type": "fp4"}, NF4, (SFT,), NOT_QUANTIZED),
    Variation({"use_bnb_nested_quant": True}, NF4, (SFT,), NOT_QUANTIZED),
    # Logging and evaluation
    Variation({"logging_steps": 2}, {"max_steps": 4, "eval_strategy": "steps"}, without=OFF_THE_LOG),
    Variation({"logging_first_step": True}, EVERY_SECOND, without=OFF_THE_LOG),
    Variation(
        {"logging_strategy": "epoch"}, {"max_steps": 6, "eval_strategy": "epoch"}, without=(*OFF_THE_LOG, "packing")
    ),
    Variation({"include_num_input_tokens_seen": "non_padding"}, without=("padding_free",)),
    Variation({"eval_strategy": "epoch"}, without=("load_best_model_at_end", "dataset_streaming")),
    Variation({"eval_steps": 1}),
    Variation({"eval_delay": 3}, without=("load_best_model_at_end",)),
    Variation({"eval_on_start": True}),
    Variation({"per_device_eval_batch_size": 2}),
    Variation({"prediction_loss_only": True}, METRICS, (PLAIN,)),
    Variation({"include_for_metrics": ["inputs", "loss"]}, METRICS, (PLAIN,), ("prediction_loss_only",)),
    Variation({"batch_eval_metrics": True}, METRICS, (PLAIN,), ("prediction_loss_only", "eval_do_concat_batches")),
    Variation({"eval_do_concat_batches": False}, METRICS, (PLAIN,), ("prediction_loss_only",)),
    # Checkpoints
    Variation(SAVES),
    Variation({"save_strategy": "epoch"}, without=("dataset_streaming",)),
    Variation({"save_total_limit": 1}, SAVES, without=("resume_from_checkpoint", "load_best_model_at_end")),
    Variation({"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}, SAVES),
    Variation({"resume_from_checkpoint": "checkpoint-2"}, SAVES, without=NOT_RESUMED),
    Variation({"ignore_data_skip": True}, RESUMED, without=NOT_RESUMED),
    Variation(
        {"restore_callback_states_from_checkpoint": True}, {**RESUMED, "Trainer.callbacks": True}, without=NOT_RESUMED
    ),
    # The trainer's arguments
    argument("data_collator", kinds=(PLAIN,)),
    argument("processing_class", kinds=(SFT,), given={"form": "text"}, without=("eos_token", "Trainer.data_collator")),
    argument("compute_loss_func", kinds=(SFT, PLAIN)),
    argument("compute_metrics", kinds=(SFT, PLAIN), without=("packing", "padding_free")),
    argument("preprocess_logits_for_metrics", METRICS, (PLAIN,), ("prediction_loss_only",)),
    argument("callbacks"),
    argument("optimizers", kinds=(PLAIN,), without=(*OWN_OPTIMIZER, "Trainer.optimizer_cls_and_kwargs")),
    argument("optimizer_cls_and_kwargs", kinds=(SFT, PLAIN), without=OWN_OPTIMIZER),
    argument("model_init", kinds=(PLAIN,), without=("Trainer.optimizers",)),
    argument("formatting_func", {"form": "text"}, (SFT,)),
    argument("ref_model", kinds=(DPO,), without=("use_peft",)),
]

# Every case has these, and sets the batch on each side as its layout needs.
IN_EVERY_CASE = (
    *("model_name_or_path", "dataset_name", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("Trainer.model", "Trainer.args", "Trainer.train_dataset", "Trainer.eval_dataset"),
)
# The script passes these whenever a case sets the option.
PASSED_WITH = {"Trainer.peft_config": "use_peft", "Trainer.quantization_config": "load_in_4bit"}

# These need a model or a tolerance of their own. Each has the test that compares it.
COMPARED_ELSEWHERE = {
    "bf16": "tests/training/test_layouts.py::test_16_bits_track_fp32",
    "fp16": "tests/training/test_layouts.py::test_16_bits_track_fp32",
    "router_aux_loss_coef": "tests/training/test_experts.py::test_options",
    "lora_target_parameters": "tests/training/test_experts.py::test_matches_one_process",
}

UNTRIED = object()

# The sweep gives each value to the ranks alone, and still expects what one process gives without it.
NO_EFFECT = {
    "They trade time for memory, or choose other kernels, and so change only the rounding.": {
        "activation_checkpointing": False,
        "activation_checkpointing_kwargs": {"every_n_layers": 2},
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": False},
        "activation_offloading": True,
        "attn_implementation": "eager",
        "padding_free": True,
        "pad_to_multiple_of": 8,
        "pad_token": "<unk>",
        "precompute_ref_log_probs": True,
        "precompute_ref_batch_size": 3,
        "eval_accumulation_steps": 1,
        "eval_use_gather_object": True,
        "torch_empty_cache_steps": 1,
        "use_cache": True,
        "bnb_4bit_quant_storage": "float32",
        **dict.fromkeys(("torch_compile", "torch_compile_backend", "torch_compile_mode"), UNTRIED),
        **dict.fromkeys(("use_liger_kernel", "liger_kernel_config", "tf32", "full_determinism"), UNTRIED),
    },
    "They say how the rows are fetched.": {
        "accelerator_config": {"dispatch_batches": True, "even_batches": False, "non_blocking": True},
        "dataloader_num_workers": 1,
        "dataloader_persistent_workers": True,
        "dataloader_prefetch_factor": 3,
        "dataloader_multiprocessing_context": "fork",
        "dataloader_pin_memory": False,
        "dataset_num_proc": 1,
    },
    "They say what is shown, or where results go.": {
        "disable_tqdm": True,
        "log_on_each_node": False,
        "logging_nan_inf_filter": False,
        "run_name": "sweep",
        "report_to": "none",
        "save_only_model": True,
        "debug": "underflow_overflow",
        **dict.fromkeys(("output_dir", "log_level", "log_level_replica", "skip_memory_metrics"), UNTRIED),
        **dict.fromkeys(("project", "trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"), UNTRIED),
        **dict.fromkeys(("push_to_hub", "hub_token", "hub_model_id", "hub_private_repo", "hub_revision"), UNTRIED),
        **dict.fromkeys(("hub_strategy", "hub_always_push"), UNTRIED),
    },
    "They say where the model's files and code come from.": {"model_revision": "main", "trust_remote_code": True},
    "mnlaunch settles them from the job or the storage.": {
        "dtype": "auto",
        "save_on_each_node": True,
    },
    "They are for DDP or the process group, and Trainer itself reads no `do_` option.": {
        "ddp_find_unused_parameters": True,
        "ddp_bucket_cap_mb": 1,
        "ddp_broadcast_buffers": False,
        "ddp_static_graph": True,
        "ddp_timeout": 900,
        "do_train": True,
        "do_eval": True,
        **dict.fromkeys(("ddp_backend", "do_predict"), UNTRIED),
    },
}
# What some of those need, and the trainers that have them.
NO_EFFECT_WITH = {
    "activation_offloading": ({}, TRL, ()),
    "activation_checkpointing_kwargs": ({"activation_checkpointing": True}, (SFT, DPO, PLAIN), ()),
    "gradient_checkpointing": ({"activation_checkpointing": True}, (SFT, DPO, PLAIN), ()),
    "padding_free": ({}, (SFT,), ("Trainer.data_collator", "packing", "max_length", "pad_to_multiple_of")),
    "precompute_ref_log_probs": ({}, (DPO,), ("ld_alpha",)),
    "precompute_ref_batch_size": ({"precompute_ref_log_probs": True}, (DPO,), ("ld_alpha",)),
    "bnb_4bit_quant_storage": (NF4, (SFT,), NOT_QUANTIZED),
    "save_only_model": (SAVES, (SFT, DPO, PLAIN), ("resume_from_checkpoint",)),
    "pad_to_multiple_of": ({}, TRL, ("Trainer.compute_metrics",)),
    **dict.fromkeys(
        ("attn_implementation", "pad_token", "dataset_num_proc", "model_revision", "trust_remote_code", "dtype"),
        ({}, TRL, ()),
    ),
    # In one process too, it changes what group_by_length draws. A variation compares that.
    "dataloader_persistent_workers": ({"dataloader_num_workers": 1}, (SFT, DPO, PLAIN), ("train_sampling_strategy",)),
    **dict.fromkeys(
        ("dataloader_prefetch_factor", "dataloader_multiprocessing_context"),
        ({"dataloader_num_workers": 1}, (SFT, DPO, PLAIN), ()),
    ),
}

# Each with options that a job at tp 2 is refused for.
REFUSED = {
    "auto_find_batch_size": {"auto_find_batch_size": True},
    "average_tokens_across_devices": {"average_tokens_across_devices": False},
    "bf16_full_eval": {"bf16_full_eval": True},
    "fp16_full_eval": {"fp16_full_eval": True},
    "dataloader_in_order": {"dataloader_in_order": False, "dataloader_num_workers": 2},
    "enable_jit_checkpoint": {"enable_jit_checkpoint": True},
    "parallelism_config": {"parallelism_config": {"tp_size": 2}},
    "optim_target_modules": {"optim_target_modules": ["mlp"], "optim": "galore_adamw"},
    "load_in_8bit": {"load_in_8bit": True, "use_peft": True},
    "lora_task_type": {"lora_task_type": "SEQ_CLS", "use_peft": True},
    "deepspeed": {"deepspeed": "ds.json"},
    "fsdp": {"fsdp": "full_shard"},
    "fsdp_config": {"fsdp_config": "fsdp.json"},
    "local_rank": {"local_rank": 1},
    "use_cpu": {"use_cpu": True},
}


def harmless_variations():
    """The tried values of NO_EFFECT."""
    variations = []
    for values in NO_EFFECT.values():
        for name, value in values.items():
            if value is not UNTRIED:
                variations.append(Variation({name: value}, *NO_EFFECT_WITH.get(name, ())))
    return variations


def compared():
    names = {name for variation in VARIATIONS for name in variation.sets}
    passed = {argument for argument, option in PASSED_WITH.items() if option in names}
    return {*names, *passed, *IN_EVERY_CASE, *COMPARED_ELSEWHERE}


def without_effect():
    return {name for values in NO_EFFECT.values() for name in values}
