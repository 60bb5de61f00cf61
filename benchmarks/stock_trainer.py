"""TRL's SFTTrainer or DPOTrainer as it comes. On CPUs it gets the same help with DeepSpeed and gloo as mnlaunch does.

With --tp_size, transformers splits the model itself, and shards it across the TP groups with FSDP2.
"""

import argparse
import json
import os
from pathlib import Path

import torch
from accelerate import Accelerator
from datasets import load_dataset
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, TrainerCallback
from transformers.distributed import DistributedConfig
from trl import DPOConfig, DPOTrainer, ModelConfig, ScriptArguments, SFTConfig, SFTTrainer, TrlParser, get_peft_config

from mnlaunch.compat import cpu
from mnlaunch.compat.torch import fsdp

METHODS = {"sft": (SFTConfig, SFTTrainer), "dpo": (DPOConfig, DPOTrainer)}


class WriteMetrics(TrainerCallback):
    """Writes a line for each step to metrics.jsonl, where the benchmark looks for it."""

    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            with Path(args.output_dir, "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": state.global_step, **logs}), file=file)


def load_sharded(path, tp_size, bf16):
    """The model under transformers' TP and FSDP2, at the fastest setting: it keeps the weights gathered."""
    fsdp_size = int(os.environ["WORLD_SIZE"]) // tp_size
    config = DistributedConfig(tp_size=tp_size, fsdp_size=fsdp_size, fsdp_mixed_precision=bf16)
    model = AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, distributed_config=config, use_kernels=False
    )
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_reshard_after_forward(False, recurse=False)
            if cpu.wanted():
                fsdp.reduce_over_gloo(module)
    return model


def main():
    if cpu.wanted():
        cpu.start_gloo()
        cpu.allow_bf16()
    own_parser = argparse.ArgumentParser(allow_abbrev=False)
    own_parser.add_argument("--method", choices=METHODS, default="sft")
    own_parser.add_argument("--tp_size", type=int)
    own, flags = own_parser.parse_known_args()
    config_class, trainer_class = METHODS[own.method]
    data, args, model_args = TrlParser((ScriptArguments, config_class, ModelConfig)).parse_args_and_config(flags)

    path = model_args.model_name_or_path
    models = {"model": path}
    if own.tp_size:
        if cpu.wanted():
            Accelerator.multi_device = True  # it is true on GPUs, and accelerate refuses TP without it
        models["model"] = load_sharded(path, own.tp_size, args.bf16)
        if own.method == "dpo":
            models["ref_model"] = load_sharded(path, own.tp_size, args.bf16)
    else:
        # On a GPU, transformers would download the hub's kernels.
        args.model_init_kwargs = {**(args.model_init_kwargs or {}), "use_kernels": False}
    rows = load_dataset(data.dataset_name)["train"]
    trainer = trainer_class(
        **models, args=args, train_dataset=rows, peft_config=get_peft_config(model_args), callbacks=[WriteMetrics]
    )
    if cpu.wanted():
        cpu.schedule_as_batch()
        if trainer.is_deepspeed_enabled:
            cpu.tune()
    trainer.train()


if __name__ == "__main__":
    main()
