"""Trains with stock TRL under transformers' own TP, at tp 2 x FSDP 2, with nothing of mnlaunch imported.

`python stock_tp_ranks.py FOLDER` forks four ranks, which run each case of FOLDER/cases.json in turn. Each rank writes
what it logged, and its part of any LoRA adapter, to FOLDER/CASE-RANK.json.
"""

import json
import os
import sys
from pathlib import Path

import torch.multiprocessing
from accelerate import Accelerator
from datasets import load_dataset
from peft import LoraConfig
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

TP, FSDP = 2, 2


def load(path):
    return AutoModelForCausalLM.from_pretrained(
        path, dtype=torch.float32, distributed_config=DistributedConfig(tp_size=TP, fsdp_size=FSDP)
    )


def make_trainer(case, output):
    options = dict(case["train"], output_dir=str(output), use_cpu=True, bf16=False, save_strategy="no")
    options["per_device_train_batch_size"] = case["global_batch"] // FSDP
    path = options.pop("model_name_or_path")
    inputs = {
        "train_dataset": load_dataset(options.pop("dataset_name"))["train"],
        "processing_class": AutoTokenizer.from_pretrained(path),
    }
    if case["method"] == "dpo":
        return DPOTrainer(load(path), ref_model=load(path), args=DPOConfig(**options), **inputs)
    if options.pop("use_peft", False):
        inputs["peft_config"] = LoraConfig(task_type="CAUSAL_LM")
    return SFTTrainer(load(path), args=SFTConfig(**options), **inputs)


def local_adapter(model):
    """This rank's own values of each LoRA weight."""
    adapter = {}
    for name, weight in model.named_parameters():
        if "lora_" in name:
            local = weight.to_local() if isinstance(weight, DTensor) else weight
            adapter[name] = local.flatten().tolist()
    return adapter


def run_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    for name, case in json.loads((folder / "cases.json").read_text()).items():
        trainer = make_trainer(case, folder / name)
        trainer.train()
        steps = [line for line in trainer.state.log_history if "loss" in line]
        result = {"steps": steps, "adapter": local_adapter(trainer.model)}
        (folder / f"{name}-{rank}.json").write_text(json.dumps(result))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    Accelerator.multi_device = True  # it is true on GPUs, and accelerate refuses TP without it
    world = str(TP * FSDP)
    os.environ.update(WORLD_SIZE=world, LOCAL_WORLD_SIZE=world, MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), nprocs=TP * FSDP, start_method="fork")
