"""Runs a user's unmodified script. Its Trainer gains mnlaunch's, or it stops before step 1 at the line at fault."""

import inspect
import json
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from mnlaunch.compat.transformers.loop import NOT_UNDER_TP
from mnlaunch.findings import Failure, Finding

if TYPE_CHECKING:
    from mnlaunch.training.trainer import ParallelTrainer

_SFT, _DPO = "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"
_KNOWN_MODULES = ("mnlaunch.", "transformers.", _SFT, _DPO, "trl.trainer.base_trainer")


def run(path: str, argv: list[str]) -> None:
    if not os.path.isfile(path):
        raise Failure(Finding("path-missing", "The script does not exist.", "correct `script`.", file=path))
    # Each library is patched when the script imports it, so that a script pays only for what it uses.
    register_post_import_hook(lambda _: _on_cpu("start_gloo"), "accelerate")
    register_post_import_hook(lambda _: _on_cpu("allow_bf16"), "transformers.training_args")
    register_post_import_hook(lambda _: _load_unsharded(), "transformers.modeling_utils")
    register_post_import_hook(lambda _: _extend_trainers(), "transformers.trainer")
    register_post_import_hook(lambda _: _refuse_autotp(), "deepspeed")
    sys.argv = [path, *argv]
    sys.path.insert(0, str(Path(path).resolve().parent))
    runpy.run_path(path, run_name="__main__")


def _on_cpu(workaround: str) -> None:
    from mnlaunch.compat import cpu

    if cpu.wanted():
        getattr(cpu, workaround)()


def _load_unsharded() -> None:
    from mnlaunch.compat.transformers import models

    models.load_unsharded_under_tp()


def _stop(message: str, fix: str, method: Callable[..., Any] | None = None) -> Failure:
    """Points at `method` if the user wrote it, and else at the script's line that is running."""
    if method is not None and not method.__module__.startswith("trl."):
        code = inspect.unwrap(method).__code__
        return Failure(Finding("script-unsupported", message, fix, file=code.co_filename, line=code.co_firstlineno))
    lines = [frame.lineno for frame in traceback.extract_stack() if frame.filename == sys.argv[0]]
    return Failure(Finding("script-unsupported", message, fix, file=sys.argv[0], line=lines[-1] if lines else None))


def _extend_trainers() -> None:
    from mnlaunch.compat.transformers.trainer import substitute_classes

    substitute_classes(_extended)


@cache
def _extended(kind: type) -> type:
    from mnlaunch.training.trainer import ParallelTrainer

    ours: type = ParallelTrainer
    modules = {base.__module__ for base in kind.__mro__}
    if _SFT in modules:
        from mnlaunch.training.sft_trainer import SFTTrainer as ours
    elif _DPO in modules:
        from mnlaunch.training.dpo_trainer import DPOTrainer as ours
    if hasattr(kind, "is_extended"):
        return kind

    bases = (kind,) if issubclass(kind, ours) else (ours,) if issubclass(ours, kind) else (kind, ours)
    return type(kind.__name__, bases, {"check_script": lambda self: _check(self, kind), "is_extended": True})


def _launched_with() -> dict[str, Any]:
    """The engine, tp, and the Trainer's arguments that the job's batch decides."""
    if os.environ.get("FSDP_VERSION"):
        return {
            "engine": "fsdp2",
            "tp": int(os.environ.get("PARALLELISM_CONFIG_TP_SIZE", 1)),
            **json.loads(os.environ.get("MNLAUNCH_BATCH", "{}")),  # an FSDP2 config has no place for it
        }
    config = json.loads(Path(os.environ["ACCELERATE_DEEPSPEED_CONFIG_FILE"]).read_text())
    return {
        "engine": "deepspeed",
        "tp": config.get("tensor_parallel", {}).get("autotp_size", 1),
        "per_device_train_batch_size": config["train_micro_batch_size_per_gpu"],
        "gradient_accumulation_steps": config["gradient_accumulation_steps"],
    }


def _check(trainer: "ParallelTrainer", kind: type) -> None:
    args = trainer.args
    wanted = _launched_with()
    if not trainer.engine or (trainer.engine.name, trainer.mesh.tp.size) != (wanted.pop("engine"), wanted.pop("tp")):
        message = "This Trainer's arguments replace the job's DeepSpeed or FSDP2 config: it would train another layout."
        raise _stop(message, "remove `deepspeed`, `fsdp` and `use_cpu` from its arguments.")
    for name, value in wanted.items():
        if value not in ("auto", getattr(args, name)):
            message = f"This Trainer has {name}={getattr(args, name)}, but the job's batch makes it {value}."
            raise _stop(message, "read the arguments from the command line with HfArgumentParser, or change `batch`.")
    if trainer.mesh.tp.size == 1:
        return
    fix = "or set parallel.tp to 1."
    if trainer.model_init is not None or args.train_sampling_strategy == "batch_rebalance":
        raise _stop("model_init and batch_rebalance do not work under TP.", f"remove it, {fix}")
    for name in NOT_UNDER_TP:
        method = getattr(kind, name, None)
        if method and not method.__module__.startswith(_KNOWN_MODULES):
            message = f"{method.__qualname__} is not known to be right when each rank holds a part of each weight."
            raise _stop(message, f"use SFTTrainer's, DPOTrainer's or Trainer's own {name}, {fix}", method)


def _refuse_autotp() -> None:
    from mnlaunch.compat.deepspeed.engine import refuse_autotp

    message = "This starts DeepSpeed's own TP outside a Trainer, where mnlaunch cannot keep the loss right."
    fix = "train with transformers' Trainer or TRL's SFTTrainer or DPOTrainer, or set parallel.tp to 1."
    refuse_autotp(lambda: _stop(message, fix))
