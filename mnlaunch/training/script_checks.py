"""Stops a user's script before step 1, at the line at fault, if its Trainer would not train what the job states."""

import inspect
import traceback
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import CodeType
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


def check_gradient_hooks(model: "nn.Module", config: RankConfig) -> None:
    """Refuses a hook on a parameter that would get a part of the gradient, or would never be called."""
    from mnlaunch.compat.torch.fsdp import accumulation_hooks, gradient_hooks

    for name, parameter in model.named_parameters():
        for late_hook in accumulation_hooks(parameter):
            message = f"The hook on {name} waits for the summed gradient, which the engine holds in shards of its own."
            raise refusal(message, "remove the hook.", scripts_function(late_hook))
        if config.tp == 1:
            continue
        for hook in gradient_hooks(parameter):
            message = f"The gradient hook on {name} would get only this rank's part of the gradient."
            raise refusal(message, "remove the hook, or set parallel.tp to 1.", scripts_function(hook))


def scripts_function(callee: object) -> Callable[..., Any] | None:
    """The function that runs when `callee` is called, if the user wrote it."""
    while isinstance(callee, partial):
        callee = callee.func
    if callable(callee) and not inspect.isroutine(callee):
        callee = type(callee).__call__
    if not inspect.isroutine(callee):
        return None
    for function in (inspect.unwrap(callee), callee):  # a decorator may be the user's, or what it wraps
        code = getattr(function, "__code__", None)
        if code and is_scripts_file(code.co_filename):
            return function
    return None


def callers(module_name: str) -> list[CodeType]:
    """Who has called into this module: torch's functions from the innermost on, and last the first other one."""
    codes = []
    for frame, _line in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module in (module_name, __name__):
            continue
        codes.append(frame.f_code)
        if not module.startswith("torch."):
            break
    return codes


def is_scripts_file(path: str) -> bool:
    """Whether the code in this file is the user's: the script, or a module beside it that is not installed."""
    if this_rank.script is None:
        return False
    return _is_beside(path, this_rank.script)


@cache
def _is_beside(path: str, script: str) -> bool:
    file = Path(path).resolve()
    is_installed = "site-packages" in file.parts or "dist-packages" in file.parts
    is_ours = file.is_relative_to(Path(__file__).resolve().parents[1])
    return file.is_file() and file.is_relative_to(Path(script).resolve().parent) and not is_installed and not is_ours


def refusal(message: str, fix: str, method: Callable[..., Any] | None = None) -> Failure:
    """A failure that points at `method` if the user wrote it, and else at the script's line that is running."""
    if inspect.isroutine(method) and not method.__module__.startswith("trl."):
        code = inspect.unwrap(method).__code__
        return Failure(Finding("script-unsupported", message, fix, file=code.co_filename, line=code.co_firstlineno))
    return Failure(Finding("script-unsupported", message, fix, file=this_rank.script, line=running_line()))


def running_line() -> int | None:
    """The innermost line of the script that is running."""
    lines = (
        line
        for frame, line in traceback.walk_stack(inspect.currentframe())
        if frame.f_code.co_filename == this_rank.script
    )
    return next(lines, None)
