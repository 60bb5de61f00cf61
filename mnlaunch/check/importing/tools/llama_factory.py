"""Imports a LLaMA-Factory job: everything but its data sets, which `llama_factory_data.py` reads."""

from dataclasses import replace

from mnlaunch.check.importing.tools import common
from mnlaunch.check.importing.tools import llama_factory_keys as keys
from mnlaunch.check.importing.tools.config import ToolConfig, refuse
from mnlaunch.check.importing.tools.freezing import freeze_all_but
from mnlaunch.check.importing.tools.llama_factory_data import carry_data
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.check.sources import SourceFile
from mnlaunch.families.config import local_config
from mnlaunch.findings import UsageError
from mnlaunch.job.load import job_from

NAME = "LLaMA-Factory"


def carry_llama_factory(config: ToolConfig, setup: LaunchSetup, dataset_info: SourceFile | None) -> None:
    """Fill in the draft. The order matters: later steps read the keys that earlier ones have set.

    Args:
        config: The job's keys.
        setup: The files around it.
        dataset_info: The dataset_info.json that was given beside it, if one was.
    """
    _carry_method(config)
    config.copy(keys.SAME)
    config.copy(keys.TRAINER_OPTIONS)
    _carry_precision(config, setup)
    _carry_model_options(config)
    if not common.carry_fsdp_options(config):
        common.carry_sharding(config, setup, keys.DEEPSPEED_PRESETS)
    _carry_batch(config, setup)
    _carry_trained_weights(config)
    _carry_quantization(config)
    if carry_data(config, dataset_info):
        config.copy(keys.EVALUATION_OPTIONS)
        common.evaluate_at_least_each_epoch(config.draft, config.take("eval_dataset", "val_size"))
    else:
        config.take(*keys.EVALUATION_OPTIONS)
        config.note_harmless(filter(config.has, keys.EVALUATION_OPTIONS))
    _carry_swanlab(config)
    config.keep_defaults(keys.DEFAULTS)
    config.list_unread(keys.OTHERS)


def _carry_method(config: ToolConfig) -> None:
    draft = config.draft
    is_for_other_work = config.has("export_dir") or config.take("do_predict").switch or not config.has("dataset")
    if not config.is_on("do_train", default=not is_for_other_work):
        refuse(config.at, "It does not train: do_train is not true.", "give the file that trains the model.")
    stage = config.text("stage", "sft")
    at = config.take("stage")
    if stage not in ("sft", "pt", "dpo"):
        refuse(at, f"stage is {stage:.40}, and {common.OTHER_METHODS}.", common.OTHER_METHODS_FIX)
    if config.is_on("use_dft_loss") and stage == "sft":
        draft.set("train.loss_type", "dft", config.take("use_dft_loss"))
    if stage != "dpo":
        return

    draft.set("method", "dpo", at)
    config.copy(keys.SAME_WITH_DPO)
    loss = config.text("pref_loss", "sigmoid")
    if loss not in keys.DPO_LOSSES:
        message = f"pref_loss is {loss:.40}, which TRL's DPO does not have."
        refuse(config.take("pref_loss"), message, common.OTHER_METHODS_FIX)
    if sft_weight := config.number("pref_ftx"):
        draft.set("train.loss_type", [loss, "sft"], config.take("pref_ftx"))
        draft.set("train.loss_weights", [1, sft_weight], config.take("pref_ftx"))
    elif config.has("pref_loss"):
        draft.set("train.loss_type", loss, config.take("pref_loss"))


def _carry_precision(config: ToolConfig, setup: LaunchSetup) -> None:
    draft = config.draft
    config.take("bf16", "fp16")
    if setup.precisions:
        draft.set("precision", setup.precisions[0].name, setup.precisions[0].at)
    elif config.has("pure_bf16") and setup.options["pure_bf16"].switch:
        draft.set("precision", "bf16", setup.options["pure_bf16"])
    else:
        draft.set("precision", "fp32", comment="neither bf16 nor fp16 was on")


def _carry_model_options(config: ToolConfig) -> None:
    draft = config.draft
    attention = config.text("flash_attn", "auto").lower()
    if attention in keys.ATTENTION:
        draft.set("train.attn_implementation", keys.ATTENTION[attention], config.take("flash_attn"))
    else:
        draft.skip(config.take("flash_attn"), "transformers has no such attention")
    # The Trainer's own switch can only turn it on.
    is_asked_for = config.is_on("gradient_checkpointing")
    if config.is_on("disable_gradient_checkpointing") and not is_asked_for:
        draft.set("train.activation_checkpointing", False, config.take("disable_gradient_checkpointing"))
    if config.is_on("disable_shuffling"):
        draft.set("train.train_sampling_strategy", "sequential", config.take("disable_shuffling"))
    for name in ("add_tokens", "add_special_tokens", "new_special_tokens"):
        common.add_special_tokens(draft, config.names(name), config.take(name))


def _carry_batch(config: ToolConfig, setup: LaunchSetup) -> None:
    micro = config.count("per_device_train_batch_size") or keys.DEFAULT_MICRO
    at = config.take("per_device_train_batch_size")
    config.draft.set("batch.micro", micro, at, "" if at else f"{NAME}'s default")
    accumulation = config.count("gradient_accumulation_steps") or setup.accumulation.count or 1
    at = config.take("gradient_accumulation_steps") or at or config.at
    common.carry_batch(config, setup, replace(at, value=micro), accumulation)


def _carry_trained_weights(config: ToolConfig) -> None:
    kind = config.text("finetuning_type", "lora")
    at = config.take("finetuning_type")
    if kind not in ("lora", "full", "freeze"):
        refuse(at, f"finetuning_type is {kind:.40}, and a job's adapter is LoRA.", "set it to lora, freeze or full.")
    if kind == "lora":
        _carry_lora(config)
    else:
        unused = [*keys.SAME_WITH_LORA, "lora_target", "additional_target"]
        config.take(*unused)
        config.note_harmless(filter(config.has, unused))
    if kind == "freeze":
        _carry_trained_layers(config)

    if config.is_on("freeze_language_model"):
        config.draft.skip(config.take("freeze_language_model"), "its names depend on the model", "set train.freeze.")


def _carry_lora(config: ToolConfig) -> None:
    draft = config.draft
    at = config.take("finetuning_type")
    draft.set("train.use_peft", True, at, "" if at else f"{NAME}'s default")
    config.copy(keys.SAME_WITH_LORA)
    rank = config.count("lora_rank", keys.DEFAULT_LORA_RANK)
    config.keep_defaults({"train.lora_r": rank, "train.lora_alpha": 2 * rank, "train.lora_dropout": 0.0})
    targets = config.names("lora_target")
    if targets == ["all"]:
        draft.set("train.lora_target_modules", "all-linear", config.take("lora_target"))
    else:
        common.carry_lora_targets(draft, targets, config.take("lora_target"))
    config.keep_defaults({"train.lora_target_modules": "all-linear"})
    saved = config.names("additional_target")
    draft.set("train.lora_modules_to_save", saved or None, config.take("additional_target"))

    adapters = config.names("adapter_name_or_path")
    at = config.take("adapter_name_or_path")
    if adapters and (config.is_on("create_new_adapter") or len(adapters) > 1):
        message = "The old job merges an adapter into its model before it trains, and a job starts from one model."
        refuse(at, message, "merge it with `llamafactory-cli export`, and name the result as model_name_or_path.")
    config.take("create_new_adapter")
    if adapters:
        common.carry_adapter_to_continue(draft, at, adapters[0])


def _carry_trained_layers(config: ToolConfig) -> None:
    """`finetuning_type: freeze` trains the last layers, or the first if their number is negative."""
    at = config.take("freeze_trainable_layers")
    count = at.number if at else 2
    at = at or config.take("finetuning_type")
    if count is None or count != int(count) or abs(count) > 1000:
        refuse(at, "freeze_trainable_layers must be a number of layers.", "correct it.")
    layers = range(-int(count))
    if count > 0:
        total = _layers_of_model(config)
        if total is None:
            message = "The job must name the layers that it trains, and the model's config is not on this machine."
            refuse(at, message, "download the model, or at least its config.json, and import again.")
        layers = range(max(total - int(count), 0), total)
        if config.has("use_llama_pro") and config.is_on("use_llama_pro"):
            stride = max(total // int(count), 1)
            layers = range(stride - 1, total, stride)
    modules = ["" if name == "all" else name for name in config.names("freeze_trainable_modules")]
    globs = [f"*.{layer}.{module}*" for layer in layers for module in modules or [""]]
    globs += [f"*{name}*" for name in config.names("freeze_extra_modules")]
    freeze_all_but(config.draft, globs, at)


def _layers_of_model(config: ToolConfig) -> int | None:
    """The model's number of layers, if its config is in a folder here or in the hub's cache."""
    try:
        model = local_config(
            job_from({"train": {"model_name_or_path": config.text("model_name_or_path")}}, trains=False)
        )
    except UsageError:
        return None
    return (model.size("num_hidden_layers", 0) or None) if model else None


def _carry_quantization(config: ToolConfig) -> None:
    draft = config.draft
    bits = config.count("quantization_bit")
    at = config.take("quantization_bit")
    method = config.text("quantization_method", "bnb")
    config.take("quantization_type", "double_quantization")
    if not bits:
        return
    if method not in ("bnb", "bitsandbytes") or bits not in (4, 8):
        draft.skip(at, "the job quantizes with bitsandbytes, to 4 or 8 bits", "set train.load_in_4bit.")
        return
    draft.set(f"train.load_in_{bits}bit", True, at)
    if bits == 4:
        config.copy({"quantization_type": "train.bnb_4bit_quant_type"})
        config.copy({"double_quantization": "train.use_bnb_nested_quant"})
        config.keep_defaults({"train.use_bnb_nested_quant": True})
        common.carry_4bit_storage(draft, at)
    common.shard_quantized_with_deepspeed(draft)


def _carry_swanlab(config: ToolConfig) -> None:
    if not config.is_on("use_swanlab"):
        return
    trackers = [name for name in config.names("report_to") if name not in ("none", "swanlab")]
    config.draft.set("train.report_to", [*trackers, "swanlab"], config.take("use_swanlab"))
    config.copy({"swanlab_project": "env.SWANLAB_PROJECT", "swanlab_mode": "env.SWANLAB_MODE"})
    config.copy({"swanlab_run_name": "train.run_name"})
