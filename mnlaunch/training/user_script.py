"""Runs a user's script unmodified, and gives each Trainer that it makes mnlaunch's mixin."""

import sys
from types import ModuleType

from wrapt import register_post_import_hook

from mnlaunch.job.script import existing_file_of, run_as_main
from mnlaunch.training import option_checks, script_checks
from mnlaunch.training.process import this_rank


def run(script: str, argv: list[str]) -> None:
    """Runs a script, which is a path or a module's name, as Python would with these arguments."""
    this_rank.script = existing_file_of(script)
    # Each library is patched when the script imports it, so that a script pays only for what it uses.
    register_post_import_hook(lambda _: _require_working_gpus(argv), "accelerate")
    register_post_import_hook(_start_gloo_on_cpu, "accelerate")
    register_post_import_hook(_count_workers_in_accelerate, "accelerate")
    register_post_import_hook(_count_workers_in_arguments, "transformers.training_args")
    register_post_import_hook(_allow_bf16_on_cpu, "transformers.training_args")
    register_post_import_hook(_watch_loading_and_saving, "transformers.modeling_utils")
    register_post_import_hook(_check_saved_adapters, "peft.peft_model")
    register_post_import_hook(_extend_trainers, "transformers.trainer")
    register_post_import_hook(_refuse_autotp, "deepspeed")
    register_post_import_hook(option_checks.check_peft_options, "trl.trainer.utils")
    has_failed = True
    try:
        run_as_main(script, argv)
        has_failed = False
    except SystemExit as stop:
        has_failed = bool(stop.code)
        raise
    finally:
        _leave_models(has_failed)


def _leave_models(has_failed: bool) -> None:
    """Other ranks may still need this one's shards. A script that made no Trainer has not imported that code."""
    if module := sys.modules.get("mnlaunch.training.script_model.held_model"):
        module.held_models.end(has_failed)


def _require_working_gpus(flags: list[str]) -> None:
    from mnlaunch.training.devices import require_working_gpus

    require_working_gpus(flags)


def _start_gloo_on_cpu(_accelerate: ModuleType) -> None:
    from mnlaunch.compat import cpu

    if cpu.wanted():
        cpu.start_gloo()
        cpu.allow_offloaded_activations()


def _count_workers_in_accelerate(_accelerate: ModuleType) -> None:
    from mnlaunch.training import workers

    workers.count_in_accelerate()


def _count_workers_in_arguments(_training_args: ModuleType) -> None:
    from mnlaunch.training import workers

    workers.count_in_arguments()


def _allow_bf16_on_cpu(_training_args: ModuleType) -> None:
    from mnlaunch.compat import cpu

    if cpu.wanted():
        cpu.allow_bf16()


def _watch_loading_and_saving(_modeling_utils: ModuleType) -> None:
    from mnlaunch.compat.transformers import models, saving
    from mnlaunch.training.script_model.empty_parameters import check_saving
    from mnlaunch.training.script_model.loading import make_under_zero3

    models.load_unsharded(make_under_zero3)
    saving.check_before(saving.MODELS, check_saving)


def _check_saved_adapters(_peft_model: ModuleType) -> None:
    from mnlaunch.compat.transformers import saving
    from mnlaunch.training.script_model.empty_parameters import check_saving

    saving.check_before(saving.ADAPTERS, check_saving)


def _extend_trainers(_trainer: ModuleType) -> None:
    from mnlaunch.compat.transformers import models
    from mnlaunch.compat.transformers.trainer import substitute_classes

    models.generate_alone_if_unsharded()
    substitute_classes(_with_mixin)


def _with_mixin(scripts_class: type) -> type:
    from mnlaunch.training.trainers.choice import with_mixin

    return with_mixin(scripts_class)


def _refuse_autotp(_deepspeed: ModuleType) -> None:
    from mnlaunch.compat.deepspeed.engine import refuse_autotp

    message = "This starts DeepSpeed's own TP outside a Trainer, where mnlaunch cannot keep the loss right."
    fix = "train with transformers' Trainer or TRL's SFTTrainer or DPOTrainer, or set parallel.tp to 1."
    refuse_autotp(lambda: script_checks.refusal(message, fix))
