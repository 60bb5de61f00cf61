"""Imports an Axolotl job: everything but its data sets, which `axolotl_data.py` reads."""

import re
from dataclasses import replace

from mnlaunch.check.importing.tools import axolotl_keys as keys
from mnlaunch.check.importing.tools import common
from mnlaunch.check.importing.tools.axolotl_data import carry_data
from mnlaunch.check.importing.tools.config import ToolConfig, refuse
from mnlaunch.check.importing.tools.freezing import freeze_all_but, glob_of_pattern
from mnlaunch.check.setups import LaunchSetup
from mnlaunch.job import train

NAME = "Axolotl"


def carry_axolotl(config: ToolConfig, setup: LaunchSetup) -> None:
    """Fill in the draft. The order matters: later steps read the keys that earlier ones have set."""
    _carry_method(config)
    config.copy(keys.SAME)
    _carry_precision(config)
    _carry_activations(config)
    _carry_optimizer(config)
    _carry_warmup(config)
    _carry_attention(config)
    _carry_parallel(config, setup)
    _carry_batch(config, setup)
    _carry_adapter(config)
    _carry_quantization(config)
    _carry_frozen(config)
    _carry_tokens(config)
    has_evaluation_rows = carry_data(config)
    _carry_saves(config)
    _carry_evaluation(config, has_evaluation_rows)
    _carry_reports(config)
    _list_plugins(config)
    config.keep_defaults(keys.DEFAULTS)
    config.list_unread(keys.OTHERS)


def _carry_method(config: ToolConfig) -> None:
    draft = config.draft
    for name in ("reward_model", "process_reward_model", "diffusion", "kd_trainer", "trainer_cls"):
        at = config.take(name)
        if at and at.switch is not False:
            refuse(at, f"{name} asks for another trainer, and {common.OTHER_METHODS}.", common.OTHER_METHODS_FIX)
    at = config.take("rl")
    if not at or at.switch is False:
        return
    method = config.text("rl").lower()
    if method not in ("dpo", "ipo"):
        refuse(at, f"rl is {method:.40}, and {common.OTHER_METHODS}.", common.OTHER_METHODS_FIX)
    draft.set("method", "dpo", at)
    config.copy(keys.SAME_WITH_DPO)
    section = config.section("trl")
    section.copy({"beta": "train.beta"})
    section.list_unread()
    if method == "ipo":
        draft.set("train.loss_type", "ipo", at)


def _carry_precision(config: ToolConfig) -> None:
    draft = config.draft
    bf16 = config.take("bf16")
    is_bf16 = bf16.switch or bf16.value == "full" or config.is_on("bfloat16")
    is_fp16 = [name for name in ("fp16", "float16") if config.is_on(name)]
    config.take("bfloat16", "float32")
    if is_bf16:
        draft.set("precision", "bf16", bf16 or config.take("bfloat16"))
    elif is_fp16:
        draft.set("precision", "fp16", config.take(*is_fp16))
    elif bf16.switch is False:
        draft.set("precision", "fp32", bf16)
    else:
        draft.set("precision", "bf16", bf16, "Axolotl's `auto`, on a GPU that has bf16")
    if config.take("tf32").switch:
        draft.set("train.tf32", True, config.take("tf32"))


def _carry_activations(config: ToolConfig) -> None:
    draft = config.draft
    checkpointing = config.take("gradient_checkpointing")
    if checkpointing:  # a word, such as `offload`, turns it on too
        draft.set("train.activation_checkpointing", checkpointing.switch is not False, checkpointing)
    offloading = config.take("activation_offloading")
    if offloading and offloading.switch is not False:
        draft.set("train.activation_offloading", True, offloading)
    elif str(checkpointing.value).startswith("offload"):
        draft.set("train.activation_offloading", True, checkpointing)
    if config.take("torch_compile").switch:
        config.copy(common.same_names("torch_compile torch_compile_backend torch_compile_mode"))


def _carry_optimizer(config: ToolConfig) -> None:
    draft = config.draft
    optimizer = config.take("optimizer")
    if optimizer.value == "adamw_hf":  # transformers has removed its own copy of AdamW
        draft.set("train.optim", "adamw_torch", optimizer)
    elif optimizer and optimizer.value not in train.options()["optim"].split("|"):
        draft.skip(optimizer, "transformers has no such optimizer, so the job uses AdamW", "check the learning rate.")
        draft.set("train.optim", "adamw_torch_fused", comment="in place of the old optimizer: check it")
    arguments = config.take("optim_args")
    if isinstance(arguments.value, dict):
        draft.set("train.optim_args", ",".join(f"{key}={value}" for key, value in arguments.value.items()), arguments)
    else:
        draft.set("train.optim_args", arguments.value, arguments)

    schedule = config.take("lr_scheduler")
    if schedule and schedule.value not in train.options()["lr_scheduler_type"].split("|"):
        draft.skip(schedule, "transformers has no such schedule, so the job uses cosine")
        draft.set("train.lr_scheduler_type", "cosine", comment="in place of the old schedule: check it")
    floor = config.number("cosine_min_lr_ratio")
    if floor and schedule.value in (None, "cosine"):
        draft.set("train.lr_scheduler_type", "cosine_with_min_lr", config.take("cosine_min_lr_ratio"))
        draft.set("train.lr_scheduler_kwargs", {"min_lr_rate": floor}, config.take("cosine_min_lr_ratio"))


def _carry_warmup(config: ToolConfig) -> None:
    draft = config.draft
    at = config.take("warmup_steps", "warmup_ratio")
    if draft.get("train.lr_scheduler_type") == "constant":  # it never warms up
        return
    if config.has("warmup_steps"):
        draft.set("train.warmup_steps", config.number("warmup_steps"), at)
    elif at:
        draft.set("train.warmup_steps", min(config.number("warmup_ratio"), 0.999999), at)
        draft.note("warmup_ratio is now warmup_steps, and was converted.", "", at)
    elif max_steps := config.count("max_steps"):
        config.keep_defaults({"train.warmup_steps": min(int(0.03 * max_steps), 100)})
    else:
        config.keep_defaults({"train.warmup_steps": 0.03})
        message = "The job warms up for 3% of its steps, as Axolotl does by default, but without its limit of 100."
        draft.note(message, "set train.warmup_steps to 100 if the run has more than 3,300 steps.", config.at)


def _carry_attention(config: ToolConfig) -> None:
    draft = config.draft
    for name, implementation in keys.ATTENTION_SWITCHES.items():
        if config.is_on(name):
            draft.set("train.attn_implementation", implementation, config.take(name))
    at = config.take("attn_implementation")
    if at.value in ("xformers", "sage", "s2", "fp8"):
        draft.skip(at, "transformers has no such attention, so the job uses the model's default")
    elif at:
        draft.set("train.attn_implementation", at.value, at)

    overrides = config.take("overrides_of_model_config", "model_config")
    if isinstance(overrides.value, dict):
        draft.set("train.model_init_kwargs", overrides.value, overrides)
    elif overrides:
        refuse(overrides, f"{overrides.name} must be a mapping of keys and values.", "correct it.")


def _carry_parallel(config: ToolConfig, setup: LaunchSetup) -> None:
    draft = config.draft
    if not common.carry_fsdp_options(config):
        common.carry_sharding(config, setup, keys.DEEPSPEED_PRESETS)
    if config.count("dp_shard_size") > 1 and not config.has("deepspeed") and not draft.has("parallel.engine"):
        draft.set("parallel.engine", "fsdp2", config.take("dp_shard_size"))
        draft.set("parallel.zero_stage", 3, config.take("dp_shard_size"))
    for name, job_key in (
        ("tensor_parallel_size", "parallel.tp"),
        ("sequence_parallel_degree", "parallel.cp"),
        ("context_parallel_size", "parallel.cp"),
    ):
        if config.count(name) > 1:
            draft.set(job_key, config.count(name), config.take(name))

    replicas = config.count("dp_replicate_size")
    nodes = draft.get("cluster.nodes")
    if replicas > 1 and draft.get("parallel.engine") == "fsdp2":
        at = config.take("dp_replicate_size")
        if nodes and nodes % replicas == 0:
            draft.set("parallel.shard_nodes", nodes // replicas, at)
        else:
            draft.skip(at, "a job replicates across groups of whole nodes", "set parallel.shard_nodes.")


def _carry_batch(config: ToolConfig, setup: LaunchSetup) -> None:
    """Axolotl takes any two of the micro-batch, the accumulation and their product, `batch_size`."""
    product = config.count("batch_size")
    accumulation = config.count("gradient_accumulation_steps")
    micro = config.count("micro_batch_size") or 1
    if not accumulation:
        accumulation = max(product // micro, 1)
    at = config.take("micro_batch_size", "gradient_accumulation_steps", "batch_size") or config.at
    config.draft.set("batch.micro", micro, at)
    dp = 0
    if config.has("dp_shard_size") and not config.has("expert_parallel_size"):
        dp = config.count("dp_shard_size") * config.count("dp_replicate_size", 1)
    common.carry_batch(config, setup, replace(at, value=micro), accumulation, dp)
    if config.is_on("group_by_length"):
        config.draft.set("train.train_sampling_strategy", "group_by_length", config.take("group_by_length"))


def _carry_adapter(config: ToolConfig) -> None:
    draft = config.draft
    at = config.take("adapter")
    if not at:  # Axolotl then ignores the adapter's settings
        unused = [*keys.SAME_WITH_LORA, "lora_target_modules", "lora_target_linear"]
        config.take(*unused)
        config.note_harmless(filter(config.has, unused))
        return
    if at.value not in ("lora", "qlora"):
        refuse(at, f"adapter is {at.value!s:.40}, and a job's adapter is LoRA.", "set it to lora or qlora.")
    draft.set("train.use_peft", True, at)
    config.copy(keys.SAME_WITH_LORA)
    config.keep_defaults({"train.lora_dropout": 0.0})

    targets = config.take("lora_target_modules")
    if config.is_on("lora_target_linear"):
        draft.set("train.lora_target_modules", "all-linear", config.take("lora_target_linear"))
        if re.search("embed|wte|lm_head", str(targets.value)):
            draft.skip(targets, "all-linear cannot be joined with the embeddings or the head", "list all the modules.")
    elif isinstance(targets.value, str):  # a regular expression, to PEFT as to TRL
        draft.set("train.lora_target_modules", targets.value, targets)
    else:
        common.carry_lora_targets(draft, config.names("lora_target_modules"), targets)
    if config.has("lora_model_dir"):
        common.carry_adapter_to_continue(draft, config.take("lora_model_dir"), config.text("lora_model_dir"))


def _carry_quantization(config: ToolConfig) -> None:
    draft = config.draft
    if config.is_on("load_in_8bit"):
        draft.set("train.load_in_8bit", True, config.take("load_in_8bit"))
    if config.is_on("load_in_4bit"):
        at = config.take("load_in_4bit")
        draft.set("train.load_in_4bit", True, at)
        common.carry_4bit_storage(draft, at)
        section = config.section("bnb_config_kwargs")
        section.copy({"bnb_4bit_use_double_quant": "train.use_bnb_nested_quant"})
        section.copy(common.same_names("bnb_4bit_quant_type bnb_4bit_quant_storage"))
        section.list_unread()
        config.keep_defaults({"train.use_bnb_nested_quant": True})
    common.shard_quantized_with_deepspeed(draft)


def _carry_frozen(config: ToolConfig) -> None:
    at = config.take("unfrozen_parameters")
    if at:
        patterns = at.value if isinstance(at.value, list) else [at.value]
        globs = [glob_of_pattern(str(pattern)) for pattern in patterns]
        if None in globs or config.has("adapter"):
            reason = "it cannot be written as globs over the model's own weights, so it freezes nothing in the job"
            config.draft.skip(at, reason, "set train.freeze.")
        else:
            freeze_all_but(config.draft, [glob for glob in globs if glob], at)
    if config.is_on("freeze_mm_modules") and config.has("processor_type"):  # on text alone, a job always does that
        config.draft.set("train.freeze_vision_tower", True, config.take("freeze_mm_modules"))


def _carry_tokens(config: ToolConfig) -> None:
    """Axolotl adds each of these tokens that the tokenizer lacks."""
    draft = config.draft
    section = config.section("special_tokens")
    for name in ("eos_token", "pad_token"):
        at = section.take(name)
        if not at:
            continue
        if name not in train.options(draft.get("method", "sft")):
            draft.skip(at, "TRL's DPO takes the tokenizer's own", "set it in the SFT job that makes the model.")
            continue
        draft.set(f"train.{name}", section.text(name), at)
        if section.text(name) not in keys.TOKENS_OF_MODELS:
            common.add_special_tokens(draft, [section.text(name)], at)
    for name in ("bos_token", "unk_token"):
        if at := section.take(name):
            draft.skip(at, "the job keeps the tokenizer's own, which may be the same")
    additional = section.take("additional_special_tokens")
    tokens = config.take("tokens")
    for at in (additional, tokens):
        if isinstance(at.value, list):
            common.add_special_tokens(draft, [str(token) for token in at.value], at)
        elif at:
            draft.skip(at, "it is not a list of tokens", "list them in train.special_tokens.")
    section.list_unread()


def _share_of_run(config: ToolConfig, times_per_epoch: str) -> float:
    """The interval of something that happens so many times an epoch, as a share of all steps. 0 if it is unset."""
    times = config.number(times_per_epoch) * config.number("num_epochs", 1)
    return 1 / times if times > 1 else 0


def _carry_interval(config: ToolConfig, kind: str) -> bool:
    """Set the strategy and the steps of `kind`, which is "save" or "eval". Returns whether the old job has any."""
    draft = config.draft
    per_epoch = config.take(f"{kind}s_per_epoch")
    steps = config.take(f"{kind}_steps")
    strategy = config.take(f"{kind}_strategy", *(["evaluation_strategy"] if kind == "eval" else []))
    share = _share_of_run(config, f"{kind}s_per_epoch")
    if per_epoch.number == 1 and not config.has("max_steps"):
        draft.set(f"train.{kind}_strategy", "epoch", per_epoch)
    elif share or steps.number:
        at = per_epoch if share else steps
        draft.set(f"train.{kind}_strategy", "steps", at)
        draft.set(f"train.{kind}_steps", share or steps.number, at)
    elif strategy:
        draft.set(f"train.{kind}_strategy", strategy.value or "no", strategy)
    return draft.has(f"train.{kind}_strategy")


def _carry_saves(config: ToolConfig) -> None:
    if not _carry_interval(config, "save"):
        config.keep_defaults({"train.save_strategy": "epoch"})
    if config.has("hub_model_id"):
        config.draft.set("train.push_to_hub", True, config.take("hub_model_id"))
        config.copy(common.same_names("hub_model_id hub_strategy hub_revision"))
        config.keep_defaults({"train.hub_private_repo": True})


def _carry_evaluation(config: ToolConfig, has_rows: bool) -> None:
    draft = config.draft
    if not has_rows:  # Axolotl then never evaluates
        config.take("evals_per_epoch", "eval_steps", "eval_strategy", "evaluation_strategy")
        config.take(*keys.SAME_WITH_EVALUATION)
        return
    if _carry_interval(config, "eval"):
        config.keep_defaults({"train.eval_on_start": True})
    common.evaluate_at_least_each_epoch(draft, config.take("test_datasets", "val_set_size"))
    config.copy(keys.SAME_WITH_EVALUATION)
    config.keep_defaults({"train.per_device_eval_batch_size": draft.get("batch.micro")})
    eval_steps = config.number("eval_steps")
    save_steps = config.number("save_steps")
    saves_at_evaluations = eval_steps and save_steps and save_steps % eval_steps == 0
    if draft.get("train.early_stopping_patience") and saves_at_evaluations:
        draft.set("train.load_best_model_at_end", True, config.take("early_stopping_patience"))
    if draft.get("train.save_strategy") == "best":
        config.keep_defaults({"train.metric_for_best_model": "loss"})


def _carry_reports(config: ToolConfig) -> None:
    trackers: list[str] = []
    first = config.at
    for tracker, (switches, settings) in keys.TRACKERS.items():
        at = config.take(*switches)
        if at and at.switch is not False:
            first = first if trackers else at
            trackers.append(tracker)
            config.copy(settings)
        config.take(*settings)
    config.draft.set("train.report_to", trackers or None, first)


def _list_plugins(config: ToolConfig) -> None:
    at = config.take("plugins")
    for plugin in config.names("plugins"):
        package = plugin.removeprefix("axolotl.integrations.").partition(".")[0]
        if package in keys.HARMLESS_PLUGINS:
            config.draft.note(f"The plugin {package} is left out: it does not change what is trained.", "", at)
        else:
            config.draft.skip(replace(at, name=f"The plugin {plugin}"), "a job runs none of Axolotl's code")
