"""The built-in trainers, and mnlaunch's Python API. sft/sft.py is the same few steps, as a script to copy and edit."""

import logging
import os
import pkgutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import datasets
import transformers
from transformers import TrainingArguments
from trl import ModelConfig, get_peft_config, get_quantization_config

from mnlaunch.artifacts import row_rules
from mnlaunch.compat import cpu, peft, startup
from mnlaunch.compat.transformers import models
from mnlaunch.data.splits import load_splits
from mnlaunch.data.training_data import check_context
from mnlaunch.families.adapter import MERGE_FIRST, SavedAdapter
from mnlaunch.findings import Failure, Finding, show
from mnlaunch.methods import method_of, needs_decoder
from mnlaunch.training import hub_access, inputs
from mnlaunch.training.config_file import with_config_file
from mnlaunch.training.devices import require_working_gpus
from mnlaunch.training.flags import is_given
from mnlaunch.training.launch import EngineSettings, launched_layout
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.loading import read_config
from mnlaunch.training.monitoring.early_stopping import EarlyStopping
from mnlaunch.training.monitoring.samples import Samples
from mnlaunch.training.options import DataArguments, parse_flags
from mnlaunch.training.precision import compute_dtype
from mnlaunch.training.process import rank_config, set_up_environment, this_rank
from mnlaunch.training.row_settings import RecordRules, settle_rules
from mnlaunch.training.script_model.loading import make_under_zero3
from mnlaunch.training.trainers.mixin import ParallelTrainer

__all__ = ["load_splits", "make_trainer", "parse_options", "reporting"]


def parse_options(argv: list[str] | None = None) -> tuple[DataArguments, TrainingArguments, ModelConfig]:
    """Reads the flags and joins the process group. All ranks must call it.

    Args:
        argv: The flags. By default, the command line's.

    Returns:
        TRL's ScriptArguments, the method's config (SFTConfig, or with `--method dpo` DPOConfig) and TRL's ModelConfig.
    """
    set_up_environment()
    if cpu.wanted():
        cpu.start_gloo()
        cpu.allow_bf16()
        cpu.allow_offloaded_activations()
        peft.train_new_tokens_on_cpu()
    models.load_unsharded(make_under_zero3)
    hub_access.make_kernels_opt_in()

    argv = with_config_file(sys.argv[1:] if argv is None else argv)
    require_working_gpus(argv)
    data, args, model, job = parse_flags(argv)
    this_rank.flag_settings = job.rank_settings()

    # These take a moment, and loading the data may take minutes.
    startup.check()
    engine = EngineSettings.of_arguments(args)
    config = rank_config(engine)
    mesh = Mesh(args.device, launched_layout(args, engine, config), args.process_index)
    rules = settle_rules(
        args, mesh, resumes_by_default=config.resumes_by_default, has_max_length=is_given("max_length", argv)
    )
    setattr(data, row_rules.OPTION, rules)  # for `load_splits`. It is no flag, since only a checkpoint decides it.
    this_rank.input_options = inputs.input_options(data, args, model)
    inputs.compare_files_between_nodes(this_rank.input_options, mesh)

    args.log_on_each_node = False
    if args.local_process_index > 0:
        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()
    return data, args, model


def make_trainer(args: TrainingArguments, model_args: ModelConfig, **trainer_arguments: Any) -> ParallelTrainer:
    """Loads the model, and makes the method's trainer for the launched layout. All ranks must call it.

    Args:
        args: The training options from `parse_options`, or a changed copy. Their class decides the method.
        model_args: The model's options from `parse_options`.
        **trainer_arguments: For TRL's trainer, such as train_dataset and callbacks.
    """
    if not model_args.model_name_or_path:
        raise Failure(Finding("missing-key", "model_name_or_path is not set.", "pass --model_name_or_path."))
    adapter = _saved_adapter(args, model_args, trainer_arguments)
    if adapter:
        location = adapter.on_base({"model_init_kwargs": args.model_init_kwargs})
        args.model_init_kwargs = location.pop("model_init_kwargs")
        model_args = replace(model_args, use_peft=False, **location)
        trainer_arguments["saved_adapter"] = adapter
    name = os.path.expanduser(model_args.model_name_or_path)
    args.model_init_kwargs = _loading_options(args, model_args)

    method = method_of(args)
    trainer_name = method.trainer
    if read_config(name, args.model_init_kwargs).is_encoder_decoder:
        if method.encoder_decoder_trainer is None:
            raise Failure(needs_decoder(method))
        trainer_name = method.encoder_decoder_trainer
        if model_args.lora_task_type == "CAUSAL_LM":  # TRL's default
            model_args.lora_task_type = "SEQ_2_SEQ_LM"
    trainer_arguments.setdefault("peft_config", get_peft_config(model_args))
    trainer_class = pkgutil.resolve_name(trainer_name)
    trainer = trainer_class(name, args=args, prepares_data=True, **trainer_arguments)
    is_uncut = args.max_length is None and not row_rules.are_first(this_rank.input_options)
    if is_uncut and trainer_arguments.get("formatting_func"):
        check_context(trainer.train_dataset, trainer.model.config)
    if trainer.checkpoint_manager is None:
        trainer.add_callback(RecordRules(this_rank.input_options.get(row_rules.OPTION, row_rules.PRESENT)))
    _add_evaluation_callbacks(trainer, this_rank.input_options)
    return trainer


def _add_evaluation_callbacks(trainer: ParallelTrainer, options: Mapping[str, Any]) -> None:
    if prompts := options.get("sample_prompts"):
        trainer.add_callback(Samples(trainer, prompts, options["sample_max_new_tokens"], trainer.has_chats))
    if patience := options.get("early_stopping_patience"):
        trainer.add_callback(EarlyStopping(patience, options["early_stopping_threshold"], trainer.mesh))


def _saved_adapter(
    args: TrainingArguments, model_args: ModelConfig, trainer_arguments: dict[str, Any]
) -> SavedAdapter | None:
    """The adapter that model_name_or_path names, if it does. Options that describe another adapter are refused."""
    adapter = SavedAdapter.named_by({**vars(model_args), "model_init_kwargs": args.model_init_kwargs})
    if adapter is None:
        return None
    defaults = vars(ModelConfig())
    given = {name: value for name, value in vars(model_args).items() if value != defaults.get(name)}
    refusals = adapter.refusals(given)
    if trainer_arguments.get("peft_config"):
        message = f"make_trainer is given a peft_config, and {adapter.folder} is an adapter already."
        refusals.append(Finding("contradiction", message, f"remove it, or {MERGE_FIRST}"))
    if refusals:
        raise Failure(*refusals)
    return adapter


def _loading_options(args: TrainingArguments, model_args: ModelConfig) -> dict[str, Any]:
    """What `from_pretrained` gets."""
    # An engine computes in the training precision, so loading the model in another would only cost memory.
    has_engine = EngineSettings.of_arguments(args).name is not None
    quantized = model_args
    if model_args.dtype == "auto":  # TRL would make that bitsandbytes' compute dtype, which must be a real one
        quantized = replace(model_args, dtype=str(compute_dtype(args)).removeprefix("torch."))
    options = {
        "revision": model_args.model_revision,
        "trust_remote_code": args.trust_remote_code,
        "attn_implementation": model_args.attn_implementation,
        "dtype": compute_dtype(args) if has_engine else model_args.dtype,
        "quantization_config": get_quantization_config(quantized),
        **(args.model_init_kwargs or {}),
    }
    return {key: value for key, value in options.items() if value is not None}


@contextmanager
def reporting() -> Iterator[None]:
    """For a script that `accelerate launch` starts directly: shows mnlaunch's messages, and a finding as such."""
    logger = logging.getLogger("mnlaunch")
    if logger.handlers:  # `mnlaunch run` is already listening
        yield
        return
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    try:
        yield
    except Failure as failure:
        show(failure.findings, err=True)
        sys.exit(failure.exit_status)


def main(argv: list[str]) -> None:
    """Trains a job that has no script of its own, and saves the model."""
    trainer = prepare(argv)
    trainer.train(trainer.args.resume_from_checkpoint)
    trainer.save_model()
    trainer.end()


def prepare(argv: list[str]) -> ParallelTrainer:
    """The built-in trainer for these flags, ready to train."""
    argv = with_config_file(argv)
    data_args, args, model_args = parse_options(argv)
    train, evaluation = load_splits(data_args, args)
    hub_access.after_data(argv)
    return make_trainer(args, model_args, train_dataset=train, eval_dataset=evaluation)
