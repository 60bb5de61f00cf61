"""Runs a user's script unmodified, and gives each Trainer that it makes mnlaunch's mixin."""

import pkgutil
from functools import cache
from types import ModuleType

from wrapt import register_post_import_hook

from mnlaunch.job.script import existing_file_of, run_as_main
from mnlaunch.methods import METHODS
from mnlaunch.training import script_checks
from mnlaunch.training.process import this_rank


def run(script: str, argv: list[str]) -> None:
    """Runs a script, which is a path or a module's name, as Python would with these arguments."""
    this_rank.script = existing_file_of(script)
    # Each library is patched when the script imports it, so that a script pays only for what it uses.
    register_post_import_hook(_start_gloo_on_cpu, "accelerate")
    register_post_import_hook(_allow_bf16_on_cpu, "transformers.training_args")
    register_post_import_hook(_load_models_unsharded, "transformers.modeling_utils")
    register_post_import_hook(_extend_trainers, "transformers.trainer")
    register_post_import_hook(_refuse_autotp, "deepspeed")
    run_as_main(script, argv)


def _start_gloo_on_cpu(_accelerate: ModuleType) -> None:
    from mnlaunch.compat import cpu

    if cpu.wanted():
        cpu.start_gloo()


def _allow_bf16_on_cpu(_training_args: ModuleType) -> None:
    from mnlaunch.compat import cpu

    if cpu.wanted():
        cpu.allow_bf16()


def _load_models_unsharded(_modeling_utils: ModuleType) -> None:
    from mnlaunch.compat.transformers import models

    models.load_unsharded_under_tp()


def _extend_trainers(_trainer: ModuleType) -> None:
    from mnlaunch.compat.transformers.trainer import substitute_classes

    substitute_classes(_with_mixin)


def _refuse_autotp(_deepspeed: ModuleType) -> None:
    from mnlaunch.compat.deepspeed.engine import refuse_autotp

    message = "This starts DeepSpeed's own TP outside a Trainer, where mnlaunch cannot keep the loss right."
    fix = "train with transformers' Trainer or TRL's SFTTrainer or DPOTrainer, or set parallel.tp to 1."
    refuse_autotp(lambda: script_checks.refusal(message, fix))


@cache
def _with_mixin(scripts_class: type) -> type:
    """The class that is made in place of the Trainer class that the script names. It keeps that name."""
    ours = _our_class_for(scripts_class)
    if issubclass(scripts_class, ours):
        return scripts_class
    is_stock_class = issubclass(ours, scripts_class)
    bases = (ours,) if is_stock_class else (scripts_class, ours)
    return type(scripts_class.__name__, bases, {})


def _our_class_for(scripts_class: type) -> type:
    """The trainer of the method that the script's class derives from, or else the bare mixin."""
    from mnlaunch.training.trainers.mixin import ParallelTrainer

    trl_bases = {base.__name__ for base in scripts_class.__mro__ if base.__module__.startswith("trl.trainer.")}
    for method in METHODS.values():
        stock_name = method.stock_trainer.partition(":")[2]
        if stock_name in trl_bases:
            return pkgutil.resolve_name(method.trainer)
    return ParallelTrainer
