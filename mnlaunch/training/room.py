"""Decides a rank's `Room` from what its Trainer has, as `plan` does from a job."""

import math
from dataclasses import astuple
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
from accelerate.utils import is_peft_model
from torch import nn
from transformers import PreTrainedModel, TrainingArguments

from mnlaunch.cluster.limits import read_kernel_file, usable_memory
from mnlaunch.compat.torch.attention import implementation
from mnlaunch.families.catalog import shape_of
from mnlaunch.families.config import ModelConfig
from mnlaunch.findings import Failure
from mnlaunch.job.schema import Batch, Job, Parallel
from mnlaunch.methods import method_of
from mnlaunch.planning.lengths import Lengths
from mnlaunch.planning.room import Room, room_for
from mnlaunch.planning.setup import TrainingSetup, elements
from mnlaunch.training.context import RankContext
from mnlaunch.training.engines.base import ShardingEngine
from mnlaunch.training.launch import EngineSettings
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.towers import tower_parameters
from mnlaunch.training.precision import precision_of
from mnlaunch.training.process import this_rank

UNSTATED_LENGTH = 4096  # the tokens of a row, for a Trainer whose arguments have no max_length

# The trainer's arguments that the estimates read, under the same names as in a job's `train`.
_OPTIONS = (
    "activation_checkpointing",
    "activation_checkpointing_kwargs",
    "activation_offloading",
    "disable_dropout",
    "label_smoothing_factor",
    "loss_type",
    "packing",
    "precompute_ref_log_probs",
    "router_aux_loss_coef",
)
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_UNCOUNTED_SHARE = 0.02  # of its parameters, that a model may have beyond those that its config gives


def room_of(
    context: RankContext,
    args: TrainingArguments,
    model: nn.Module,
    has_stock_loss: bool,
    longest: int | None,
    image_tokens: int = 0,
) -> Room:
    """A collective that gives all ranks the room that each of them has.

    Args:
        context: This rank's.
        args: The trainer's.
        model: With any adapter, before TP or the engine has changed it.
        has_stock_loss: Whether it is scored by TRL's SFT or DPO loss. Any other is taken to hold the full logits.
        longest: The tokens of the data's longest sequence, if all of it has been tokenized.
        image_tokens: The most tokens that the images of one of its rows take.
    """
    if this_rank.planned_room:
        return this_rank.planned_room
    device_bytes = _device_bytes(context.mesh)
    lengths = Lengths(longest, longest, image_tokens=image_tokens, most_image_tokens=image_tokens) if longest else None
    setup = _setup_of(context, args, model, has_stock_loss, lengths)
    own = room_for(setup, device_bytes) if setup else Room()
    if context.config.once_a_step == "off":
        own = Room(own.tokens)
    by_rank = context.mesh.exchange(astuple(own))
    tokens, keeps_gathered, reduces_once = (min(column) for column in zip(*by_rank, strict=True))
    return Room(int(tokens), bool(keeps_gathered), bool(reduces_once))


def _device_bytes(mesh: Mesh) -> float:
    """A collective that gives this rank's share of its device's total memory."""
    procs = len(mesh.node_ranks)
    machines = mesh.gather(read_kernel_file(_BOOT_ID))
    if mesh.device.type == "cuda":
        ranks_per_gpu = math.ceil(procs / torch.cuda.device_count())
        return torch.cuda.get_device_properties(mesh.device).total_memory / ranks_per_gpu
    ranks_on_machine = machines.count(machines[mesh.rank])  # containers may be several nodes on one machine
    return min(usable_memory() / procs, psutil.virtual_memory().total / ranks_on_machine)


def _setup_of(
    context: RankContext, args: TrainingArguments, model: nn.Module, has_stock_loss: bool, lengths: Lengths | None
) -> TrainingSetup | None:
    """None for a model that the estimates do not describe."""
    base = unwrapped(model)
    adapter = _adapter_options(model)
    if not isinstance(base, PreTrainedModel) or adapter is None:
        return None
    try:
        shape = shape_of(ModelConfig(base.config.to_dict()))
    except Failure:
        return None
    layout = context.mesh.layout
    if layout.tp > shape.max_tp:
        return None

    train = {name: getattr(args, name) for name in _OPTIONS if hasattr(args, name)}
    train["max_length"] = getattr(args, "max_length", min(UNSTATED_LENGTH, shape.max_length or UNSTATED_LENGTH))
    train["optim"] = context.engine.optimizer_name.lower()
    train["attn_implementation"] = implementation(base.config.get_text_config())
    if lengths and lengths.most_image_tokens:
        train["freeze_vision_tower"] = not any(parameter.requires_grad for parameter in tower_parameters(base))
    config = context.config
    precision = precision_of(args)
    if not isinstance(context.engine, ShardingEngine) and base.dtype == torch.float32:
        precision = "fp32"  # autocast leaves the weights as they are
    job = Job.model_construct(
        method=method_of(args).name,
        parallel=_parallel_section(context, args),
        precision=precision,
        kernels=config.kernels,
        batch=Batch(micro=None if config.fills_memory else layout.micro_batch, balance=config.balance),
        train=train | adapter,
        script=None if has_stock_loss else "with a loss of its own",
        deepspeed={"zero_optimization": _zero_section(args)},
    )
    setup = TrainingSetup(job, layout, shape, cuda=context.mesh.device.type == "cuda", seen_lengths=lengths)
    return setup if _counts_all_parameters(setup, model) else None


def _adapter_options(model: Any) -> dict[str, Any] | None:
    """The options under `train` that would make the model's adapter. None for any but plain LoRA."""
    if not is_peft_model(model):
        return {}
    lora = getattr(model, "active_peft_config", None)
    if lora is None or lora.peft_type != "LORA" or lora.use_dora:
        return None
    targets = ["all-linear"] if isinstance(lora.target_modules, str) else lora.target_modules or []  # a pattern
    return {
        "use_peft": True,
        "lora_r": max([lora.r, *lora.rank_pattern.values()]),
        "lora_dropout": lora.lora_dropout,
        "lora_target_modules": sorted({name.rpartition(".")[2] for name in targets}),
        "lora_target_parameters": sorted(lora.target_parameters or []),
        "lora_modules_to_save": sorted(lora.modules_to_save or []),
    }


def _zero_section(args: TrainingArguments) -> dict[str, Any]:
    plugin = args.deepspeed_plugin
    return dict(plugin.deepspeed_config.get("zero_optimization", {})) if plugin else {}


def _parallel_section(context: RankContext, args: TrainingArguments) -> Parallel:
    zero = _zero_section(args)
    offloaded = {key for key in ("offload_optimizer", "offload_param") if _is_offloaded(zero.get(key))}
    offload: Literal["none", "optimizer", "all"] = "optimizer" if offloaded else "none"
    if "offload_param" in offloaded or EngineSettings.of_arguments(args).offloads:
        offload = "all"
    config = context.config
    return Parallel(
        engine=config.engine or "deepspeed",
        tp=context.mesh.tp.size,
        cp=context.mesh.cp.size,
        zero_stage=context.engine.zero_stage,
        sequence_parallel=config.sequence_parallel,
        mlp_tiles=config.mlp_tiles,
        offload=offload,
    )


def _is_offloaded(section: dict[str, Any] | None) -> bool:
    return section is not None and section.get("device", "none") != "none"


def _counts_all_parameters(setup: TrainingSetup, model: nn.Module) -> bool:
    """Not so where a script has added to the model, or trains what the estimates take for frozen, such as a tower."""
    held = 0
    trained = 0
    for parameter in model.parameters():
        size = getattr(parameter, "ds_numel", parameter.numel())  # `from_pretrained` may have sharded it for ZeRO-3
        held += size
        if parameter.requires_grad:
            trained += size
    counted_trained = elements(setup.trained(setup.model))
    counted_held = setup.model.parameters
    if setup.lora:
        counted_held += 2 * counted_trained  # DPO keeps a frozen copy of an adapter that it trains on from
    uncounted = max(held - counted_held, trained - counted_trained)
    return uncounted <= _UNCOUNTED_SHARE * setup.model.parameters
