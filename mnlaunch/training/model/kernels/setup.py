"""Chooses a model's kernels from the job's `kernels`, and uses only those that pass their check on every rank."""

import os

import torch
from transformers import PreTrainedModel, TrainingArguments

from mnlaunch.configs.rank import RankConfig
from mnlaunch.training import loss
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.context_parallel.forward import share_tokens
from mnlaunch.training.model.kernels import attention, layers
from mnlaunch.training.model.kernels.check import KernelCheck
from mnlaunch.training.model.kernels.compiler import Kernel, warn_of_fallback
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.model.tensor_parallel.splits import split_of
from mnlaunch.training.precision import compute_dtype


def adapt_options(args: TrainingArguments, mesh: Mesh, config: RankConfig) -> None:
    """Settles what `torch_compile` and `use_liger_kernel` mean under TP or FSDP2, before the Accelerator is made."""
    backend = args.torch_compile_backend or os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no")
    if backend.lower() != "no" and not _can_compile_full_model(config):
        args.torch_compile = True
        args.torch_compile_backend = "no"
        mesh.say("Under TP, CP or FSDP2, torch_compile compiles only the fused kernels of `kernels: on`.")
    # Liger's loss multiplies by the head's weight itself, and so would see one rank's slice.
    if args.use_liger_kernel and mesh.tp.size > 1:
        args.liger_kernel_config = {**(args.liger_kernel_config or {}), "fused_linear_cross_entropy": False}


def use_kernels(
    model: torch.nn.Module, args: TrainingArguments, mesh: Mesh, config: RankConfig, balances: bool = False
) -> None:
    """Gives a model its attention for packed rows and its fused kernels.

    All ranks must call it, after TP has split the model and before the engine shards it. With `balances`, the
    trainer may join rows that its collator has padded.
    """
    Kernel.compiles = False
    base = unwrapped(model)
    dtype = compute_dtype(args)
    if mesh.cp.size > 1:
        kernel = attention.one_by_one if config.kernels == "off" else _attention_kernel(base, mesh, dtype)
        share_tokens(model, mesh, kernel)
    if config.kernels == "off":
        return
    joins_rows = balances or getattr(args, "packing", False) or getattr(args, "padding_free", False)
    if joins_rows and mesh.cp.size == 1 and attention.supports(base):
        attention.use(base, _attention_kernel(base, mesh, dtype))
    if _wants_fusion(args, mesh, config):
        _fuse(base, mesh, dtype, with_layers=not args.use_liger_kernel)


def _can_compile_full_model(config: RankConfig) -> bool:
    """Under TP, CP or FSDP2, its graph would break at each collective and at each of the engine's hooks."""
    return config.tp == config.cp == 1 and config.engine != "fsdp2"


def _wants_fusion(args: TrainingArguments, mesh: Mesh, config: RankConfig) -> bool:
    if config.kernels == "on":
        return True
    if args.torch_compile:
        return not _can_compile_full_model(config)
    return mesh.device.type == "cuda"


def _attention_kernel(model: PreTrainedModel, mesh: Mesh, dtype: torch.dtype) -> attention.Varlen:
    """The first of the device's kernels that passes its check. Ranks may differ: each computes only its own heads."""
    problem = None
    for name, kernel in attention.device_kernels(mesh.device, dtype).items():
        problem = attention.comparison(name, kernel, model, mesh.device).problem(mesh.device, dtype)
        if problem is None:
            mesh.say(f"Packed rows use the variable-length attention of {name}.")
            return kernel
    if problem:
        warn_of_fallback("Packed rows get one call of SDPA for each sequence", problem)
    return attention.one_by_one


def _fuse(model: PreTrainedModel, mesh: Mesh, dtype: torch.dtype, with_layers: bool) -> None:
    """Compares each fused kernel with eager code, and applies them all only if they match on every rank."""
    fusions = list(layers.fusions(model, mesh.device)) if with_layers else []
    comparisons = {fusion.comparison.name: fusion.comparison for fusion in fusions}
    for comparison in _loss_comparisons(model, mesh):
        comparisons[comparison.name] = comparison

    own_problem = None
    with Kernel.on_trial():
        for comparison in comparisons.values():
            own_problem = own_problem or comparison.problem(mesh.device, dtype)
    for rank, problem in enumerate(mesh.gather(own_problem)):
        if problem:
            if mesh.rank == 0:
                warn_of_fallback("Fused kernels are not used", f"On rank {rank}: {problem}")
            return

    Kernel.compiles = True
    for fusion in fusions:
        fusion.apply()
    if comparisons:
        mesh.say(f"Fused kernels match eager code on this device, in {len(comparisons)} comparisons.")


def _loss_comparisons(model: PreTrainedModel, mesh: Mesh) -> list[KernelCheck]:
    """The checks of the vocabulary-parallel loss, if the model's head is split."""
    head = model.get_output_embeddings() if mesh.tp.size > 1 else None
    if head is None or split_of(head.weight) is None:
        return []
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    return loss.comparisons(len(head.weight), softcap, mesh.device)
