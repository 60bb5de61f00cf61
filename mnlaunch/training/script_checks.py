"""Stops a user's script before step 1, at the line at fault, if its Trainer would not train what the job states."""

import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mnlaunch.compat.transformers.loop import NOT_UNDER_TP, own_method
from mnlaunch.configs.rank import RankConfig
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.launch import EngineSettings
from mnlaunch.training.process import this_rank

if TYPE_CHECKING:  # a script need not use transformers
    from torch import nn
    from transformers import Trainer, TrainingArguments


def check_arguments(config: RankConfig, settings: EngineSettings, args: "TrainingArguments") -> None:
    """Refuses a Trainer whose own arguments give another engine, tp or batch than the job's."""
    if (settings.name, settings.tp) != (config.engine, config.tp):
        message = "This Trainer's arguments replace the job's DeepSpeed or FSDP2 config: it would train another layout."
        raise refusal(message, "remove `deepspeed`, `fsdp` and `use_cpu` from its arguments.")
    decided = {"per_device_train_batch_size": config.micro_batch, "gradient_accumulation_steps": config.accumulation}
    for name, value in decided.items():
        if value is not None and getattr(args, name) != value:
            message = f"This Trainer has {name}={getattr(args, name)}, but the job's batch makes it {value}."
            raise refusal(message, "read the arguments from the command line with HfArgumentParser, or change `batch`.")


def check_trainer(trainer: "Trainer", config: RankConfig) -> None:
    """Refuses a Trainer that would escape the sharding, or whose own code may take a slice for the full weight."""
    if trainer.model_init is not None and (config.tp > 1 or config.engine == "fsdp2"):
        message = "model_init makes a new model when training starts, which TP and FSDP2 would not have sharded."
        raise refusal(message, "give the Trainer a model, or use the deepspeed engine at tp 1.")
    if config.engine:
        _check_not_sharded_yet(trainer.model)
    _check_gradient_hooks(trainer.model, config, is_sharded=False)
    _check_trls_options(trainer, config)
    if config.tp == 1:
        return
    for name in NOT_UNDER_TP:
        if method := own_method(type(trainer), name):
            message = f"{method.__qualname__} goes around the check that the ranks of a TP group have the same rows."
            fix = f"use Trainer's own {name}, or set parallel.tp to 1."
            raise refusal(message, fix, method)


def _check_trls_options(trainer: "Trainer", config: RankConfig) -> None:
    """Refuses the options with which TRL reads or writes weights in ways that know only of ZeRO."""
    if config.tp == 1 and config.engine != "fsdp2":
        return
    unsupported = ["use_vllm", "use_transformers_continuous_batching"]
    if not hasattr(trainer, "load_reference"):
        unsupported.append("sync_ref_model")
    for name in unsupported:
        if getattr(trainer.args, name, False):
            message = f"With {name}, this Trainer would take each rank's part of a weight for the full one."
            raise refusal(message, "remove it, or use the deepspeed engine at tp 1.")


def check_training(trainer: "Trainer", config: RankConfig) -> None:
    """Refuses what a script has done between making its Trainer and this call of `train`."""
    _check_gradient_hooks(trainer.model, config, is_sharded=True)
    if trainer.deepspeed is not None and trainer.model_init is None:
        message = "Under DeepSpeed, one Trainer cannot train a second time: it has discarded its optimizer's state."
        raise refusal(message, "make a new Trainer, or set parallel.engine to fsdp2.")


def _check_not_sharded_yet(model: "nn.Module") -> None:
    from torch.distributed.tensor import DTensor

    from mnlaunch.training.model.tensor_parallel.splits import split_of

    if any(isinstance(parameter, DTensor) or split_of(parameter) for parameter in model.parameters()):
        message = "An earlier Trainer has sharded this model, and TP and FSDP2 cannot shard it a second time."
        raise refusal(message, "save it with that Trainer's save_model, and load it again with from_pretrained.")


def _check_gradient_hooks(model: "nn.Module", config: RankConfig, is_sharded: bool) -> None:
    """Refuses a hook on a parameter that would get a part of the gradient under TP, or under FSDP2 never be called.

    Args:
        is_sharded: Whether the engine has the model already. FSDP2 keeps the hooks that were there before.
    """
    from mnlaunch.compat.torch.fsdp import gradient_hooks
    from mnlaunch.training.model.tensor_parallel.collectives import all_reduce

    if config.tp > 1:
        problem = "would get only this rank's part of the gradient"
        fix = "remove the hook, or set parallel.tp to 1."
    elif config.engine == "fsdp2" and is_sharded:
        problem = "would never be called, since FSDP2 computes with a gathered copy"
        fix = "register it before you make the Trainer."
    else:
        return
    for name, parameter in model.named_parameters():
        for hook in gradient_hooks(parameter):
            is_tps_own = getattr(hook, "func", None) is all_reduce
            if not is_tps_own:
                raise refusal(
                    f"The gradient hook on {name} {problem}.", fix, hook if inspect.isfunction(hook) else None
                )


def is_scripts_file(path: str) -> bool:
    """Whether the code in this file is the user's: the script, or a module beside it that is not installed."""
    if this_rank.script is None:
        return False
    file = Path(path).resolve()
    is_installed = "site-packages" in file.parts or "dist-packages" in file.parts
    is_ours = file.is_relative_to(Path(__file__).resolve().parents[1])
    return file.is_relative_to(Path(this_rank.script).resolve().parent) and not is_installed and not is_ours


def refusal(message: str, fix: str, method: Callable[..., Any] | None = None) -> Failure:
    """A failure that points at `method` if the user wrote it, and else at the script's line that is running."""
    if method is not None and not method.__module__.startswith("trl."):
        code = inspect.unwrap(method).__code__
        return Failure(Finding("script-unsupported", message, fix, file=code.co_filename, line=code.co_firstlineno))
    lines = [frame.lineno for frame in traceback.extract_stack() if frame.filename == this_rank.script]
    innermost = lines[-1] if lines else None
    return Failure(Finding("script-unsupported", message, fix, file=this_rank.script, line=innermost))
