"""Patches and private names of DeepSpeed's engine."""

import functools
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from deepspeed import DeepSpeedEngine
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.utils import groups
from torch import Tensor
from torch.distributed import ProcessGroup

from mnlaunch.compat.deepspeed.waits import gradient_norm
from mnlaunch.compat.targets import Target

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_INIT_GROUPS = Target("deepspeed.utils.groups:_init_tp_mesh_device", "tensor_model_parallel_size")
_PARTITION = Target(f"{_ENGINE}._apply_autotp_partitioning", "model tp_config", uses="ds_autotp_parsed")
Target(f"{_ENGINE}._configure_tensor_parallel", uses="_apply_autotp_partitioning")
Target(f"{_ENGINE}._configure_tensor_parallel_states", uses="first_dataloader_check")
Target("deepspeed.runtime.utils:is_model_parallel_parameter", uses="tensor_model_parallel")
Target(f"{_ENGINE}._zero3_consolidated_16bit_state_dict")

# Those that scripts call on `trainer.model_wrapped`.
METHODS_THAT_READ_SHARDS = ("forward", "save_checkpoint", "save_16bit_model", "_zero3_consolidated_16bit_state_dict")


def make_groups(tp: int) -> tuple[ProcessGroup, ProcessGroup]:
    """This rank's TP and DP groups. They are DeepSpeed's own, so ZeRO shards over the very same DP group."""
    _INIT_GROUPS.get()(tensor_model_parallel_size=tp)
    return groups.get_tensor_model_parallel_group(), groups.get_data_parallel_group()


def refuse_autotp(refusal: Callable[[], Exception]) -> None:
    """Makes DeepSpeed's own TP raise `refusal()` for a model that mnlaunch has not split."""
    partition = _PARTITION.get()

    def only_if_split(engine: DeepSpeedEngine, model: object, *args: Any, **kwargs: Any) -> Any:
        if not getattr(model, "ds_autotp_parsed", False):
            raise refusal()
        return partition(engine, model, *args, **kwargs)

    _PARTITION.replace(only_if_split)


def expose_optimizer_defaults(prepared: Iterable[Any]) -> None:
    """Gives ZeRO's wrapper the optimizer's `defaults`, where the schedules with a final rate read the first one."""
    for engine in prepared:
        is_training = isinstance(engine, DeepSpeedEngine) and engine.basic_optimizer is not None
        if is_training and not hasattr(engine.optimizer, "defaults"):
            engine.optimizer.defaults = engine.basic_optimizer.defaults


def skip_batch_check(engine: DeepSpeedEngine) -> None:
    """Turns off DeepSpeed's comparison of the first batch between TP ranks, which pickles it."""
    engine.first_dataloader_check.remove()


Target(f"{_ENGINE}._take_model_step", "lr_kwargs")
Target(f"{_ENGINE}.step", uses="_take_model_step")
Target(f"{_ENGINE}.get_global_grad_norm", uses="_global_grad_norm")

Target(f"{_ENGINE}.clip_fp32_gradients", "")
_UNFUSED = "deepspeed.runtime.fp16.unfused_optimizer:FP16_UnfusedOptimizer"
Target(f"{_UNFUSED}.step", uses="_skip_invalid_grad_norm _update_scale unscale_and_clip_grads fp32_groups")


def fix_stage_0(engine: DeepSpeedEngine, tp_rank: int, tp_group: ProcessGroup | None) -> None:
    """Corrects four faults of DeepSpeed's step without ZeRO, and has it compute the gradient's norm only once.

    Call it on a new engine, before a checkpoint is loaded. `tp_group` is None without TP.
    """
    optimizer = engine.optimizer
    backward = engine.backward
    step = engine._take_model_step
    scaled_norm = 0.0  # of the running step

    def scale() -> float:
        return float(optimizer.loss_scale_config.cur_scale) if engine.fp16_enabled() else 1.0

    def scaled_backward(loss: Tensor, **kwargs: Any) -> Tensor:
        # In fp16 it divides the gradients by a loss scale that it never applied.
        return backward(loss.float() * scale(), **kwargs)

    def step_with_norm(*args: Any) -> None:
        nonlocal scaled_norm
        pairs = [(parameter, parameter.grad) for parameter in engine.module.parameters() if parameter.grad is not None]
        for parameter, gradient in pairs:
            # In 16 bits it looks for the mark of a split parameter on the gradient, and so counts one rank's parts.
            gradient.tensor_model_parallel = getattr(parameter, "tensor_model_parallel", False)
        scaled_norm = gradient_norm(pairs, tp_rank, [tp_group] if tp_group else [], engine.device).item()
        norm = scaled_norm / scale()
        step(*args)
        engine._global_grad_norm = norm  # in fp32 it reports none

    def clip_fp32_gradients() -> None:
        torch.nn.utils.clip_grads_with_norm_(
            engine.module.parameters(), engine.gradient_clipping(), torch.full((), scaled_norm, device=engine.device)
        )

    if isinstance(optimizer, FP16_UnfusedOptimizer):
        # In 16 bits it allocates its state by taking a step, which decays the weights and shifts Adam's count.
        engine.basic_optimizer.state.clear()
        optimizer.refresh_fp32_params()
        if not optimizer.fused_lamb_legacy:
            optimizer.step = lambda: _step_in_16_bits(optimizer, scaled_norm)
    engine.backward = scaled_backward
    engine._take_model_step = step_with_norm
    engine.clip_fp32_gradients = clip_fp32_gradients


def _step_in_16_bits(optimizer: FP16_UnfusedOptimizer, scaled_norm: float) -> None:
    """Its own step, which would wait for the device once for each parameter to learn what the norm already says."""
    if not math.isfinite(scaled_norm):
        optimizer._skip_invalid_grad_norm()
        return
    optimizer.overflow = False
    pairs: list[tuple[Tensor, Tensor]] = []
    for masters, parameters in zip(optimizer.fp32_groups, optimizer.fp16_groups, strict=True):
        pairs += zip(masters, parameters, strict=True)
    for master, parameter in pairs:
        master.grad = torch.zeros_like(master) if parameter.grad is None else parameter.grad.to(master.dtype)
    optimizer.unscale_and_clip_grads(scaled_norm)
    optimizer._update_scale(False)  # only now, since it may double the scale that the gradients have
    optimizer.optimizer.step()
    for master, parameter in pairs:
        master.grad = None
        parameter.data.copy_(master.data)


Target(f"{_ENGINE}.save_checkpoint", "save_dir", uses="save_non_zero_checkpoint")
Target(f"{_ENGINE}._load_checkpoint", uses="_get_all_ckpt_names")
Target(f"{_ENGINE}._get_all_zero_checkpoints", uses="_get_all_zero_checkpoint_names")
Target(f"{_ENGINE}._get_all_ckpt_names", "checkpoints_path tag")
Target(f"{_ENGINE}._get_ckpt_name", "checkpoints_path tag")
Target(f"{_ENGINE}._get_all_zero_checkpoint_names", "load_dir tag bf16_mode")
Target(f"{_ENGINE}._get_rank_zero_ckpt_name", "checkpoints_path tag mp_rank dp_rank bf16_mode")


def use_node_local_storage(engine: DeepSpeedEngine, tp: int, dp: int, first_rank_on_storage: int) -> None:
    """Lets DeepSpeed save and load where nodes do not see each other's files.

    It looks for other ranks' files even where it reads none.
    Here each storage gets the files that its ranks read, and each rank looks for its own files alone.
    """
    rank = engine.global_rank
    dp_rank, tp_rank = divmod(rank, tp)
    if not engine.zero_optimization_partition_weights():
        # Below stage 3, the storage's first TP group writes the weights.
        engine.save_non_zero_checkpoint = rank - first_rank_on_storage < tp

    def own_optimizer_file(folder: str, tag: str, bf16_mode: bool) -> list[str]:
        return [engine._get_rank_zero_ckpt_name(folder, tag, tp_rank, dp_rank, bf16_mode)] * dp

    save = engine.save_checkpoint

    @functools.wraps(save)
    def save_and_name(folder: str, **options: Any) -> None:
        save(folder, **options)
        if rank == first_rank_on_storage:
            Path(folder, "latest").write_text(f"global_step{engine.global_steps}")

    engine.save_checkpoint = save_and_name
    engine._get_all_ckpt_names = lambda folder, tag: [engine._get_ckpt_name(folder, tag)] * tp
    engine._get_all_zero_checkpoint_names = own_optimizer_file
