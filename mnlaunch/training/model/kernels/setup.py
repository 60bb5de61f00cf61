"""Chooses a model's kernels from the job's `kernels`, and uses only those that pass their check on every rank."""

import logging
import os

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend
from torch import nn
from transformers import TrainingArguments

from mnlaunch.compat import fsdp
from mnlaunch.findings import Failure, Finding
from mnlaunch.job.schema import switch
from mnlaunch.training import loss
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.kernels import attention, layers
from mnlaunch.training.model.kernels.check import Comparison
from mnlaunch.training.model.kernels.compiler import Kernel, warn_of_fallback
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.tensor_parallel.splits import split_of

logger = logging.getLogger("mnlaunch")


def adapt_options(args: TrainingArguments, accelerator: Accelerator, mesh: Mesh) -> None:
    """What `torch_compile` and `use_liger_kernel` come to under TP or FSDP2."""
    if _compiles_regions(mesh) and accelerator.state.dynamo_plugin.backend != DynamoBackend.NO:
        # A graph of the whole model would break at each collective and at each of ZeRO-3's hooks.
        accelerator.state.dynamo_plugin.backend, args.torch_compile = DynamoBackend.NO, True
        _say(mesh, "Under TP or FSDP2, torch_compile compiles the regions of `kernels: on`, and not the whole model.")
    # Its loss multiplies by the head's weight itself, and so would see one rank's part.
    if args.use_liger_kernel and mesh.tp.size > 1:
        args.liger_kernel_config = {**(args.liger_kernel_config or {}), "fused_linear_cross_entropy": False}


def use_kernels(model: nn.Module, args: TrainingArguments, mesh: Mesh) -> None:
    """Called by every rank, after the model is split and before the engine shards it."""
    mode, base = _mode(), unwrapped(model)
    dtype = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    Kernel.compiles = False
    if mode == "off":
        return
    if any(getattr(args, name, False) for name in ("packing", "padding_free")) and attention.supports(base):
        attention.use(base, _attention_kernel(base, mesh, dtype))
    by_default = _compiles_regions(mesh) if args.torch_compile else mesh.device.type == "cuda"
    if mode == "on" or by_default:
        _fuse(base, mesh, dtype, with_layers=not args.use_liger_kernel)


def _compiles_regions(mesh: Mesh) -> bool:
    return mesh.tp.size > 1 or fsdp.is_launched()


def _mode() -> str:
    mode = switch(os.environ.get("MNLAUNCH_KERNELS") or "auto")
    if mode not in ("auto", "on", "off"):
        raise Failure(Finding("invalid-value", f"MNLAUNCH_KERNELS is {mode!r:.80}.", "give auto, on or off."))
    return mode


def _attention_kernel(model: nn.Module, mesh: Mesh, dtype: torch.dtype) -> attention.Varlen:
    """Ranks may differ here: each computes only its own heads."""
    problem = None
    for name, kernel in attention.device_kernels(mesh.device, dtype).items():
        problem = attention.comparison(name, kernel, model, mesh.device).problem(mesh.device, dtype)
        if problem is None:
            _say(mesh, f"Packed rows use the variable-length attention of {name}.")
            return kernel
    if problem:
        warn_of_fallback("Packed rows get one call of SDPA for each sequence", problem)
    return attention.one_by_one


def _fuse(model: nn.Module, mesh: Mesh, dtype: torch.dtype, with_layers: bool) -> None:
    fusions = list(layers.fusions(model, mesh.device)) if with_layers else []
    comparisons = {fusion.comparison.name: fusion.comparison for fusion in fusions}
    comparisons |= {comparison.name: comparison for comparison in _loss_comparisons(model, mesh)}
    with Kernel.on_trial():
        problems = (comparison.problem(mesh.device, dtype) for comparison in comparisons.values())
        own_problem = next(filter(None, problems), None)
    for rank, problem in enumerate(mesh.gather(own_problem)):
        if problem:
            if mesh.rank == 0:
                warn_of_fallback("Fused kernels are not used", f"On rank {rank}: {problem}")
            return
    Kernel.compiles = True
    for fusion in fusions:
        fusion.apply()
    if comparisons:
        _say(mesh, f"Fused kernels match eager code on this device, in {len(comparisons)} comparisons.")


def _loss_comparisons(model: nn.Module, mesh: Mesh) -> list[Comparison]:
    head = model.get_output_embeddings() if mesh.tp.size > 1 else None
    if head is None or split_of(head.weight) is None:
        return []
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return loss.comparisons(len(head.weight), softcap, mesh.device)


def _say(mesh: Mesh, message: str) -> None:
    if mesh.rank == 0:
        logger.info(message)
