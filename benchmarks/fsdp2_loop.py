"""The benchmark's training as a plain loop under torch's FSDP2. Its argument is the job, as a JSON file."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

from mnlaunch.compat import cpu
from mnlaunch.compat.torch import fsdp


def sharded_model(train, precision, device):
    """The model under FSDP2's fastest setting, which keeps the weights gathered between forward and backward."""
    model = AutoModelForCausalLM.from_pretrained(train["model_name_or_path"], dtype=torch.float32, use_kernels=False)
    if train["activation_checkpointing"]:
        model.activation_checkpointing_enable()
    policy = MixedPrecisionPolicy(torch.bfloat16 if precision == "bf16" else None)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
        if device == "cpu":
            fsdp.reduce_over_gloo(module)  # the cheaper reduce-scatter that every other contender gets
    return model.train()


def own_batches(train):
    """This rank's tokens, as [steps, rows, length]."""
    tokenizer = AutoTokenizer.from_pretrained(train["model_name_or_path"])
    lines = Path(train["dataset_name"], "train.jsonl").read_text().splitlines()
    texts = [json.loads(line)["text"] for line in lines]
    ids = tokenizer(texts, truncation=True, max_length=train["max_length"], return_tensors="pt").input_ids
    by_rank = ids.view(train["max_steps"], dist.get_world_size(), -1, train["max_length"])
    return by_rank[:, dist.get_rank()]


def main(job):
    train = job["train"]
    device = job["cluster"]["device"]
    if device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    model = sharded_model(train, job["precision"], device)
    if device == "cpu":
        cpu.schedule_as_batch()
    optimizer = torch.optim.AdamW(model.parameters(), train["learning_rate"], weight_decay=0.0, fused=True)

    for step, rows in enumerate(own_batches(train).to(device), 1):
        loss = model(rows, labels=rows, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        mean_loss = loss.detach() / dist.get_world_size()
        dist.all_reduce(mean_loss)
        if dist.get_rank() == 0:
            with Path(train["output_dir"], "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": step, "loss": mean_loss.item()}), file=file)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
