"""The built-in SFT and DPO. sft/sft.py is the same few steps, as a script to copy and edit."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from trl import DPOConfig, ModelConfig, SFTConfig, get_peft_config, get_quantization_config

from mnlaunch.cluster.compile_caches import compile_cache_environment
from mnlaunch.compat import cpu, startup
from mnlaunch.compat.transformers import models
from mnlaunch.data.splits import load_splits
from mnlaunch.findings import Failure, Finding, show
from mnlaunch.training import hub_access, inputs, options
from mnlaunch.training.dpo_trainer import DPOTrainer
from mnlaunch.training.engines import engine_of, mesh_of
from mnlaunch.training.mesh import check_world
from mnlaunch.training.model.loading import read_config
from mnlaunch.training.sft_trainer import Seq2SeqSFTTrainer, SFTTrainer
from mnlaunch.training.trl_trainer import TRLTrainer

__all__ = ["load_splits", "make_trainer", "parse_options", "reporting"]


def parse_options(argv: list[str] | None = None) -> tuple[options.DataArguments, SFTConfig | DPOConfig, ModelConfig]:
    """TRL's ScriptArguments, SFTConfig (with `--method dpo`, DPOConfig) and ModelConfig. Joins the process group."""
    os.environ.update(compile_cache_environment(os.environ))
    if cpu.wanted():
        cpu.start_gloo()
        cpu.allow_bf16()
    models.load_unsharded_under_tp()
    hub_access.make_kernels_opt_in()
    data, args, model = options.parse_options(sys.argv[1:] if argv is None else argv)
    args.method = "dpo" if isinstance(args, DPOConfig) else "sft"  # the data's form follows from it
    startup.check()
    check_world(args.world_size)
    inputs.check_options(data, args, model, mesh_of(args))
    args.log_on_each_node = False
    if args.local_process_index > 0:
        import datasets
        import transformers

        datasets.disable_progress_bars()
        transformers.logging.disable_progress_bar()
    return data, args, model


def make_trainer(args: SFTConfig | DPOConfig, model_args: ModelConfig, **trainer_arguments: Any) -> TRLTrainer:
    """An SFTTrainer or DPOTrainer for the launched layout. `trainer_arguments` are TRL's, such as train_dataset."""
    name = model_args.model_name_or_path
    if not name:
        raise Failure(Finding("missing-key", "model_name_or_path is not set.", "pass --model_name_or_path."))
    name = os.path.expanduser(name)
    # An engine computes in the training precision, so loading it in another would only cost memory.
    precision = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else torch.float32
    settings = {
        "revision": model_args.model_revision,
        "trust_remote_code": args.trust_remote_code,
        "attn_implementation": model_args.attn_implementation,
        "dtype": precision if engine_of(args) else model_args.dtype,
        "quantization_config": get_quantization_config(model_args),
        **(args.model_init_kwargs or {}),
    }
    args.model_init_kwargs = {key: value for key, value in settings.items() if value is not None}
    encoder_decoder = read_config(name, args.model_init_kwargs).is_encoder_decoder
    if encoder_decoder and model_args.lora_task_type == "CAUSAL_LM":
        model_args.lora_task_type = "SEQ_2_SEQ_LM"
    trainer_arguments.setdefault("peft_config", get_peft_config(model_args))
    kind = DPOTrainer if isinstance(args, DPOConfig) else Seq2SeqSFTTrainer if encoder_decoder else SFTTrainer
    return kind(name, args=args, prepares_data=True, **trainer_arguments)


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
    trainer = prepare(argv)
    trainer.train(trainer.args.resume_from_checkpoint)
    trainer.save_model()
    trainer.end()


def prepare(argv: list[str]) -> TRLTrainer:
    data_args, args, model_args = parse_options(argv)
    train, evaluation = load_splits(data_args, args)
    hub_access.after_data(argv)
    return make_trainer(args, model_args, train_dataset=train, eval_dataset=evaluation)
