"""A training script that fails in the way its argument names. record.py runs it on two ranks."""

import mmap
import os
import signal
import sys
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn


def healthy():
    dist.all_reduce(torch.ones(4))


def on_rank_1(action):
    healthy()
    if dist.get_rank() == 1:
        action()
    healthy()


def killed():
    on_rank_1(lambda: os.kill(os.getpid(), signal.SIGKILL))


def unknown():
    on_rank_1(lambda: {"prompt": ""}["completion"])


def straggler():
    on_rank_1(lambda: time.sleep(60))


def too_large():
    on_rank_1(lambda: torch.empty(1 << 46))


def full_disk():
    on_rank_1(lambda: torch.save(torch.ones(1 << 20), "/dev/full"))


def fill_shared_memory():
    with open("/dev/shm/buffer", "w+b") as file:
        file.truncate(8 << 20)
        mmap.mmap(file.fileno(), 0).write(bytes(8 << 20))


def small_shm():
    on_rank_1(fill_shared_memory)


def different_sizes():
    dist.all_reduce(torch.ones(1000 * (1 + dist.get_rank())))


def split_model():
    from torch.distributed.tensor import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Linear(8, 8))
    return parallelize_module(model, init_device_mesh("cpu", (2,)), {"1": ColwiseParallel(), "2": RowwiseParallel()})


def clipping():
    model = split_model()
    model(torch.ones(2, 8)).sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)


def matmul():
    torch.ones(2, 8) @ split_model()[1].weight.T


def mesh():
    dist.device_mesh.init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))["tp"]


def mesh_index():
    dist.device_mesh.init_device_mesh("cpu", (2,)).size(1)


def half_the_vocabulary():
    logits, labels = torch.ones(2, 16, 64).chunk(2, -1)[dist.get_rank()], torch.ones(2, 16, dtype=torch.long)
    nn.functional.cross_entropy(logits.reshape(-1, 64), labels.view(-1))


def masked_slice():
    print({"tp": 2, "sequence_parallel": True})
    labels = torch.tensor([-100] * 8 + [1] * 8).chunk(2)[dist.get_rank()]
    loss = nn.functional.cross_entropy(torch.ones(8, 64), labels)
    dist.all_reduce(loss)
    print({"loss": loss.item() / 2, "epoch": 0.1})


def batch():
    import deepspeed

    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 1}
    deepspeed.initialize(model=nn.Linear(2, 2), config=config)


def zero3_embedding(before=lambda: None):
    import deepspeed

    with deepspeed.zero.Init(config_dict_or_path={"train_batch_size": 2, "zero_optimization": {"stage": 3}}):
        before()
        return nn.Embedding(64, 8)


def ungathered():
    zero3_embedding()(torch.tensor([1]))


def first_broadcast():
    zero3_embedding(lambda: time.sleep(60 * dist.get_rank()))


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=10))
    globals()[sys.argv[-1]]()
