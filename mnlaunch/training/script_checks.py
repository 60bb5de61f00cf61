"""Stops a user's script before step 1, at the line at fault, if its Trainer would not train what the job states."""

import inspect
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from mnlaunch.compat.transformers.loop import NOT_UNDER_TP, own_method
from mnlaunch.configs.rank import RankConfig
from mnlaunch.findings import Failure, Finding
from mnlaunch.training.launch import EngineSettings
from mnlaunch.training.process import this_rank

if TYPE_CHECKING:  # a script need not use transformers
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
    if config.tp == 1:
        return
    if trainer.args.train_sampling_strategy == "batch_rebalance":
        raise refusal("batch_rebalance does not work under TP.", "remove it, or set parallel.tp to 1.")
    for name in NOT_UNDER_TP:
        if method := own_method(type(trainer), name):
            message = f"{method.__qualname__} is not known to be right when each rank holds a part of each weight."
            fix = f"use SFTTrainer's, DPOTrainer's or Trainer's own {name}, or set parallel.tp to 1."
            raise refusal(message, fix, method)


def refusal(message: str, fix: str, method: Callable[..., Any] | None = None) -> Failure:
    """A failure that points at `method` if the user wrote it, and else at the script's line that is running."""
    if method is not None and not method.__module__.startswith("trl."):
        code = inspect.unwrap(method).__code__
        return Failure(Finding("script-unsupported", message, fix, file=code.co_filename, line=code.co_firstlineno))
    lines = [frame.lineno for frame in traceback.extract_stack() if frame.filename == this_rank.script]
    innermost = lines[-1] if lines else None
    return Failure(Finding("script-unsupported", message, fix, file=this_rank.script, line=innermost))
