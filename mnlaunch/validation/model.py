"""What a model's config.json rules out. The ranks give the same refusals, from the model itself."""

import os
import re
from collections.abc import Callable
from dataclasses import replace

from mnlaunch.artifacts import row_rules
from mnlaunch.families.adapter import CONFIG_FILE, SavedAdapter
from mnlaunch.families.blocks import Unsplittable
from mnlaunch.families.catalog import Family, check_weights, experts_of, family_named, family_of, tested_family
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.quantization import FROM_FP8, method_of
from mnlaunch.families.recorded import recorded_version
from mnlaunch.families.vision import VISION
from mnlaunch.findings import Finding
from mnlaunch.hub import is_hub_name
from mnlaunch.job.layout import Layout, divisors
from mnlaunch.job.option_types import as_bool
from mnlaunch.job.schema import Job
from mnlaunch.job.train import row_rules_of
from mnlaunch.validation.options import (
    adapts,
    lora_parameters,
    lora_targets,
    module_names,
    placed,
    quantization,
    uses_lora,
)
from mnlaunch.validation.packing import packing_option, packing_refusal


def encoder_decoder_refusal(model_type: str) -> Finding | None:
    """The refusal of an encoder-decoder that the built-in trainer cannot train, or None."""
    if family_named(model_type).builtin_seq2seq:
        return None
    message = f"Of the encoder-decoders, the built-in SFT trains T5 models, and this is {model_type:.60}."
    return Finding("model-unsupported", message, "set `script` to your own Seq2SeqTrainer script.")


def sequence_parallel_refusal(model_type: str, family: Family | None) -> Finding | None:
    """The refusal of sequence parallelism, unless the model's family is known to be right under it."""
    if family and family.sequence_parallel_layers:
        return None
    message = f"Sequence parallelism is not known to be right for {model_type:.60} models."
    return Finding("tp-unsupported", message, "set parallel.sequence_parallel to false.")


def tp_refusal(model_type: str, tp: int, world_size: int, split: Callable[[int], object]) -> Finding | None:
    """The refusal of a tp that does not work, or None. Its fix names the largest smaller tp that does.

    Args:
        model_type: The model's name in the message.
        tp: The job's tp.
        world_size: The ranks, which another tp must divide.
        split: Tries a tp, and raises Unsplittable if it does not work.
    """

    def obstacle(ways: int) -> str:
        try:
            split(ways)
        except Unsplittable as reason:
            return str(reason)
        return ""

    reason = obstacle(tp)
    if not reason:
        return None
    smaller = [ways for ways in reversed(divisors(world_size)) if 1 < ways < tp]
    best = next((ways for ways in smaller if not obstacle(ways)), 1)
    message = f"This {model_type:.60} model cannot be split {tp} ways: {reason}."
    return Finding("tp-unsupported", message, f"set parallel.tp to {best}, and parallel.zero_stage to 3 for memory.")


def adapter_findings(job: Job) -> list[Finding]:
    """Why the built-in trainers cannot train on from the adapter that the job names as its model."""
    adapter = None if job.script else SavedAdapter.named_by(job.train, job.env)
    if adapter is None:
        return []
    refusals = adapter.refusals(job.train)
    if not os.path.isdir(adapter.base) and not is_hub_name(adapter.base):
        message = f"The adapter's base model, {adapter.base:.200}, is neither a folder here nor a name on the hub."
        fix = f"correct base_model_name_or_path in {adapter.folder / CONFIG_FILE}."
        refusals.append(Finding("path-missing", message, fix))
    return [placed(job, "train.model_name_or_path", refusal) for refusal in refusals]


def trainer_findings(job: Job, config: ModelConfig) -> list[Finding]:
    """What the built-in trainers, or PEFT, refuse of this model on any layout."""
    findings = []
    if config.is_encoder_decoder:
        refusal = encoder_decoder_refusal(config.model_type)
        if refusal:
            findings.append(placed(job, "train.model_name_or_path", refusal))
    elif option := packing_option(job.train):
        options = job.train | {row_rules.OPTION: row_rules_of(job)}
        refusal = packing_refusal(options, config, on_cpu=job.cluster.device == "cpu")
        if refusal:
            findings.append(placed(job, f"train.{option}", refusal))
    names_targets = job.train.get("lora_target_modules") or lora_parameters(job)
    family = tested_family(config.model_type, config.text_type)
    lacks_default = family and (family.experts or (config.model_type in VISION and not config.record.lora_targets))
    if family and lacks_default and uses_lora(job) and not names_targets:
        message = f"PEFT finds nothing to adapt by default in {config.name} models."
        attention = family.tp_blocks[0]
        projections = ", ".join([*attention.compressors, *attention.columns, attention.row])
        fix = f"set train.lora_target_modules, for example to [{projections}]."
        findings.append(job.finding("missing-key", "train.use_peft", message, fix))
    if _adapts_parameters(job, config):
        findings += _parameter_adapter_findings(job)
    if job.parallel.tp == 1 and _trains_fp8_weights(job, config):  # `check_quantized` refuses them under TP
        message = f"This {config.name} checkpoint stores its weights in fp8, which cannot be trained."
        findings.append(job.finding("model-unsupported", "train.model_name_or_path", message, f"{FROM_FP8}."))
    return findings


def _trains_fp8_weights(job: Job, config: ModelConfig) -> bool:
    """Whether Trainer would refuse the loaded model. transformers dequantizes it on request, or without a GPU."""
    if not config.quantized or method_of(config.quantization) != "fp8" or uses_lora(job):
        return False
    asked_for = quantization(job)
    dequantizes = config.quantization.get("dequantize") or asked_for.get("dequantize")
    return not dequantizes and job.cluster.device != "cpu"


def _adapts_parameters(job: Job, config: ModelConfig) -> bool:
    """Whether the adapter is on a bare parameter: by `lora_target_parameters`, or by a target that PEFT converts."""
    if lora_parameters(job):
        return True
    experts = experts_of(config.model_type)
    if not experts or not config.experts:
        return False
    return bool(experts.converted(lora_targets(job, config)))


def _parameter_adapter_findings(job: Job) -> list[Finding]:
    """What PEFT refuses for an adapter on a bare parameter, such as the experts' weights."""
    findings = []
    if job.train.get("lora_dropout") not in (0, "0"):
        message = "PEFT adapts experts and routers as target_parameters, which take no dropout. TRL's default is 0.05."
        findings.append(job.finding("contradiction", "train.lora_dropout", message, "set train.lora_dropout to 0."))
    if as_bool(job.train.get("use_dora")):
        message = "PEFT adapts experts and routers as target_parameters, which cannot use DoRA."
        fix = "remove train.use_dora, or adapt only the attention."
        findings.append(job.finding("contradiction", "train.use_dora", message, fix))
    return findings


def tp_findings(job: Job, config: ModelConfig) -> list[Finding]:
    """Whether this model can be split by the job's tp, and by sequence parallelism."""
    tp = job.parallel.tp
    world_size = Layout(job.cluster.nodes or 1, job.cluster.procs_per_node or tp).ranks_to_split
    family = tested_family(config.model_type, config.text_type)
    findings = []

    refusal = tp_refusal(config.name, tp, world_size, lambda ways: _check_split(job, config, ways))
    if refusal:
        rests_on_record = not family and config.experts <= 1
        if rests_on_record and _transformers_is_newer():
            message = f"{refusal.message} That was so in transformers {recorded_version()}, and yours is newer."
            refusal = replace(refusal, message=message, severity="warning")
        findings.append(placed(job, "parallel.tp", refusal))
    elif not _is_recorded(job, config):
        message = (
            f"mnlaunch has no record of this {config.name!r} model's code, so only the ranks can tell if TP splits it."
        )
        fix = "run `mnlaunch verify` before you queue it."
        findings.append(job.finding("tp-unchecked", "parallel.tp", message, fix, "warning"))

    if job.parallel.sequence_parallel:
        refusal = sequence_parallel_refusal(config.name, family)
        if refusal:
            findings.append(placed(job, "parallel.sequence_parallel", refusal))
    return findings


def _is_recorded(job: Job, config: ModelConfig) -> bool:
    """Whether the recorded facts about this model type describe the code that will run.

    A repository's own code replaces transformers', and its TP plan with it. TRL loads a tested family's class.
    """
    runs_remote_code = config.has_remote_code and as_bool(job.train.get("trust_remote_code"))
    loads_tested_class = tested_family(config.model_type, config.text_type) is not None and not job.script
    return config.is_recorded and (loads_tested_class or not runs_remote_code)


def _check_split(job: Job, config: ModelConfig, tp: int) -> None:
    """Raises Unsplittable if the config shows that the model cannot be split `tp` ways."""
    check_weights(config.model_type, config.experts)
    _check_experts(job, config, tp)
    if not _is_recorded(job, config):
        return
    record = config.text_record
    refusal = config.record.refusal or record.refusal
    if refusal:
        raise Unsplittable(refusal)
    for switch, reason in record.refused_with.items():
        if config.is_on(switch) != record.defaults[switch]:
            raise Unsplittable(reason)
    for block in family_of(config.model_type, config.text_type, record.tp_plan).tp_blocks:
        heads = config.size(block.heads_key)
        block.check_heads(heads, config.size(block.kv_heads_key, heads), tp)
    if as_bool(job.train.get("use_dora")):
        targets = lora_targets(job, config)
        for row, switch in record.row_biases.items():
            has_bias = not switch or config.is_on(switch)
            if has_bias and adapts(targets, row):
                raise Unsplittable(f"DoRA cannot be split on {row}, which has a bias")


def _check_experts(job: Job, config: ModelConfig, tp: int) -> None:
    experts = experts_of(config.model_type)
    for parameter in lora_parameters(job):
        if not experts or not experts.can_adapt(parameter):
            raise Unsplittable(f"lora_target_parameters has {parameter:.80}, which is no matrix of experts or routers")
    if not experts:
        return
    experts.check_config(config, tp)
    saved = module_names(job.train.get("lora_modules_to_save"))
    if uses_lora(job) and (adapts(saved, "mlp.experts") or adapts(saved, "mlp")):
        raise Unsplittable("lora_modules_to_save has its experts")
    if uses_lora(job) and experts.shared and adapts(saved, f"mlp.{experts.shared.name}"):
        raise Unsplittable("lora_modules_to_save has its shared experts")


def _transformers_is_newer() -> bool:
    """Whether the installed transformers is newer than the record, and so may have gained a TP plan."""
    from importlib.metadata import PackageNotFoundError, version

    def release(text: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", text)[:2]]

    try:
        return release(version("transformers")) > release(recorded_version())
    except PackageNotFoundError:
        return False
