"""What a job's `train` options rule out, whatever the model."""

import re
from collections.abc import Mapping
from typing import Any

from mnlaunch.families.blocks import Unsplittable
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.quantization import ONLY_UNDER_LORA, check_blocks, check_quantized, method_of
from mnlaunch.findings import Finding, UsageError
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.schema import Job
from mnlaunch.job.script import TRL_SCRIPTS
from mnlaunch.job.text import read_bytes
from mnlaunch.validation import option_rules

# These optimizers look at a full weight matrix, so on its shards they would take other steps.
_FULL_MATRIX_OPTIMIZERS = re.compile("adafactor|galore|apollo|lomo|muon|lamb|stable_adamw|grokadamw", re.I)
_SWAPS_WEIGHTS = re.compile("schedule_?free", re.I)
# A script imports TRL's function, and so means by the LoRA options what TRL does.
_TRLS_ADAPTER = re.compile(rb"^from trl import (\([^)]*|.*)\bget_peft_config\b", re.M)
VOCABULARY_LAYERS = {"lm_head", "embed_tokens", "wte", "shared", "embed_in", "embed_out", "word_embeddings"}
QUANTIZED_WITHOUT_TP = Finding(
    "engine-unsupported",
    "FSDP2 cannot shard quantized weights.",
    "set parallel.engine to deepspeed, or parallel.tp to 2 or more, which splits them.",
)


def placed(job: Job, key: str, finding: Finding) -> Finding:
    """A refusal that the ranks also give, at the line that sets `key`."""
    return job.finding(finding.code, key, finding.message, finding.fix, finding.severity)


def module_names(value: object) -> tuple[str, ...]:
    """The names in an option that lists modules, given as a list or as one text."""
    text = " ".join(map(str, value)) if isinstance(value, list) else str(value or "")
    return tuple(re.findall(r"[\w.-]+", text))


def uses_lora(job: Job) -> bool:
    """Whether the job trains an adapter."""
    return bool(as_bool(job.train.get("use_peft")))


def lora_targets(job: Job, config: ModelConfig | None = None) -> tuple[str, ...]:
    """The modules that LoRA adapts: the job's, or else PEFT's default for this model. Empty without LoRA."""
    if not uses_lora(job):
        return ()
    targets = module_names(job.train.get("lora_target_modules"))
    if not targets and config:
        return tuple(config.record.lora_targets)
    return targets


def lora_parameters(job: Job) -> tuple[str, ...]:
    """The bare parameters that LoRA adapts, such as the experts' matrices. Empty without LoRA."""
    if not uses_lora(job):
        return ()
    return module_names(job.train.get("lora_target_parameters"))


def adapts(targets: tuple[str, ...], module: str) -> bool:
    """Whether PEFT takes one of the targets to name this module, which it matches by the end of its dotted name."""
    return any(target == "all-linear" or f".{module}".endswith(f".{target}") for target in targets)


def quantization(job: Job, config: ModelConfig | None = None) -> Mapping[str, Any]:
    """The quantization_config: the checkpoint's own, or else what the job asks for. Empty if neither has one."""
    if config and config.quantization:
        return config.quantization
    loading = job.train.get("model_init_kwargs")
    if isinstance(loading, dict):
        configured = loading.get("quantization_config")
        if configured and isinstance(configured, dict):
            return configured
    return {key: True for key in ("load_in_4bit", "load_in_8bit") if as_bool(job.train.get(key))}


def _check_quantization(job: Job, config: ModelConfig | None = None) -> None:
    """Raises Unsplittable if the job has quantized weights that TP cannot split."""
    settings = quantization(job, config)
    if not settings:
        return
    if config:
        check_quantized(settings, config.model_type, config.experts)
    else:
        check_quantized(settings, "", 0)
    if not uses_lora(job) or as_bool(job.train.get("use_dora")):
        raise Unsplittable(ONLY_UNDER_LORA)
    if job.script:
        raise Unsplittable("only the built-in trainer can load quantized weights in shards")
    if config is None:
        return

    if not config.quantized and method_of(settings) == "gptq":
        raise Unsplittable("GPTQ needs a checkpoint that is quantized already")
    if config.quantized and config.model_type != config.text_type:
        raise Unsplittable("a quantized checkpoint can be split only if it holds a language model alone")
    for name in sorted(module_names(job.train.get("lora_modules_to_save"))):
        if name.endswith(("_proj", "mlp", "self_attn")):
            raise Unsplittable(f"{name} is quantized, and so cannot be trained itself")
    if method_of(settings) == "bitsandbytes":
        hidden = config.size("hidden_size")
        check_blocks(hidden)
        check_blocks(config.size("intermediate_size", hidden))
        if not settings.get("llm_int8_skip_modules"):  # the other towers are quantized too
            for tower in config.towers().values():
                check_blocks(tower.count("hidden_size"))
                check_blocks(tower.count("intermediate_size"))


def optimizer_finding(name: str) -> Finding | None:
    """The refusal of this optimizer under TP or ZeRO, or None if it can take shards."""
    if _FULL_MATRIX_OPTIMIZERS.search(name):
        message = f"The {name:.80} optimizer needs full weight matrices, and TP and ZeRO hand it shards."
    elif _SWAPS_WEIGHTS.search(name):
        message = f"The {name:.80} optimizer swaps the weights to evaluate and save, which the engine would not follow."
    else:
        return None
    return Finding("optimizer-unsupported", message, "use adamw_torch_fused, or tp 1 with ZeRO stage 0.")


def trainer_findings(job: Job) -> list[Finding]:
    """What TRL's trainers refuse on any layout."""
    findings = []
    if "lm_head" in lora_targets(job):
        message = "TRL's loss reads the head's weight itself, so TRL refuses an adapter on lm_head."
        fix = "remove it from lora_target_modules. To train the head, add it to lora_modules_to_save."
        findings.append(job.finding("invalid-value", "train.lora_target_modules", message, fix))
    if job.train.get("lora_task_type") not in (None, "CAUSAL_LM", "SEQ_2_SEQ_LM"):
        message = "train.lora_task_type asks for another head than a language model's, which this trainer trains."
        findings.append(job.finding("invalid-value", "train.lora_task_type", message, "remove it."))
    return findings


def rule_findings(job: Job, read_script: bool) -> list[Finding]:
    """The options that are refused on every layout, and those that do nothing without another."""
    if not job.trainer_flags:  # the script has flags of its own, which only look like the trainer's
        return []
    options = {**job.train, "bf16": job.precision == "bf16", "fp16": job.precision == "fp16"}
    found = [*option_rules.refused(options), *option_rules.unmet(_needs(job, read_script), options)]
    return [placed(job, f"train.{name}", finding) for name, finding in found]


def _needs(job: Job, read_script: bool) -> tuple[option_rules.Need, ...]:
    """A user's script may define flags of the same names, or set more in its code. Then only the ranks can tell."""
    if not job.script:
        return option_rules.built_in_needs(job.method)
    if job.script_args:
        return ()
    if job.script.startswith(TRL_SCRIPTS):
        return option_rules.built_in_needs(job.script.removeprefix(TRL_SCRIPTS))
    if not read_script or not job.script_file:
        return ()
    try:
        source = read_bytes(job.script_file)
    except UsageError:
        return ()
    leaves_it_to_trl = _TRLS_ADAPTER.search(source) and b"use_peft" not in source and b"load_in_4bit" not in source
    return option_rules.MODEL_NEEDS if leaves_it_to_trl else ()


def sharding_findings(job: Job) -> list[Finding]:
    """The refusal of the job's optimizer under TP or ZeRO. One under `deepspeed` replaces `train.optim`."""
    key = "train.optim"
    name = job.train.get("optim")
    section = job.deepspeed.get("optimizer")
    if isinstance(section, dict) and section.get("type"):
        key = "deepspeed.optimizer"
        name = section["type"]
    refusal = optimizer_finding(str(name))
    return [placed(job, key, refusal)] if refusal else []


def engine_findings(job: Job, config: ModelConfig | None) -> list[Finding]:
    """The refusal of weights that the job's engine cannot shard."""
    if job.parallel.engine == "fsdp2" and job.parallel.tp == 1 and quantization(job, config):
        return [placed(job, "parallel.engine", QUANTIZED_WITHOUT_TP)]
    return []


def generation_findings(job: Job) -> list[Finding]:
    """The refusal of ways to generate, in a script's GRPO or RLOO, that would take a shard for the full weight."""
    findings = []
    has_tp = job.parallel.tp > 1
    if as_bool(job.train.get("use_vllm")) and (has_tp or job.parallel.engine == "fsdp2"):
        message = "With use_vllm, TRL would send vLLM this rank's shards in place of the full weights."
        fix = "remove it, or use the deepspeed engine at tp 1."
        findings.append(job.finding("script-unsupported", "train.use_vllm", message, fix))
    key = "use_transformers_continuous_batching"
    if as_bool(job.train.get(key)) and has_tp:
        message = f"{key} does not work under TP."
        findings.append(job.finding("tp-unsupported", f"train.{key}", message, "remove it, or set parallel.tp to 1."))
    return findings


def tp_findings(job: Job, config: ModelConfig | None) -> list[Finding]:
    """The options that do not work under TP."""
    reasons = []
    if VOCABULARY_LAYERS & set(lora_targets(job)):
        reasons.append("An adapter on the embedding or the head cannot be split.")
    try:
        _check_quantization(job, config)
    except Unsplittable as reason:
        reasons.append(f"This model cannot be split: {reason}.")
    findings = [job.finding("tp-unsupported", "parallel.tp", reason, "set parallel.tp to 1.") for reason in reasons]
    return findings + _kernel_findings(job)


def _kernel_findings(job: Job) -> list[Finding]:
    """The options for compiling and for Liger's kernels that do not work under TP."""
    train = job.train
    findings = []
    implied = train.get("torch_compile_backend") or train.get("torch_compile_mode")
    compiles = as_bool(train.get("torch_compile")) or implied
    if compiles and job.kernels == "off":
        message = "Under TP, train.torch_compile compiles the fused kernels, and `kernels: off` forbids those."
        findings.append(job.finding("tp-unsupported", "kernels", message, "remove one of the two."))
    liger = train.get("liger_kernel_config")
    fuses_loss = isinstance(liger, dict) and as_bool(liger.get("fused_linear_cross_entropy"))
    if fuses_loss and as_bool(train.get("use_liger_kernel")):
        message = "Liger's fused_linear_cross_entropy reads the head's weight, of which a TP rank has only a part."
        findings.append(job.finding("tp-unsupported", "train.liger_kernel_config", message, "remove that entry."))
    return findings
