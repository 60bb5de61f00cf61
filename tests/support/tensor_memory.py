"""The peak of the bytes that live tensors hold, as a GPU's allocator counts it, for ranks on CPUs."""

import multiprocessing
import os
import weakref
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import TrainerCallback

from mnlaunch.job.load import job_from, layout_of
from mnlaunch.measure import launch, rank
from mnlaunch.training import sft

_RESIZE = torch.UntypedStorage.resize_


class TensorMemory(TorchDispatchMode):
    """Sees every storage that an operator returns. What an operator frees again before it returns is not counted."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak = {}, 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        outputs = function(*args, **(kwargs or {}))
        for output in outputs if isinstance(outputs, tuple | list) else (outputs,):
            if isinstance(output, torch.Tensor) and not output.is_meta:
                self.note(getattr(output, "_local_tensor", output).untyped_storage())
        return outputs

    def note(self, storage):
        key = id(storage)
        if key not in self.sizes:
            weakref.finalize(storage, self.forget, key)
        self.live += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def forget(self, key):
        self.live -= self.sizes.pop(key)


class _ForgetLoading(TrainerCallback):
    def __init__(self, memory):
        self.memory = memory

    def on_train_begin(self, *args, **kwargs):
        self.memory.peak = self.memory.live


def training_peak(make_trainer):
    memory = TensorMemory()

    def resize(storage, size):  # how FSDP2 frees and restores gathered weights
        memory.note(_RESIZE(storage, size))
        return storage

    with memory, mock.patch.object(torch.UntypedStorage, "resize_", resize):
        trainer = make_trainer()
        trainer.add_callback(_ForgetLoading(memory))
        trainer.train()
    return memory.peak


def peak_in_pool(argv):
    return training_peak(lambda: sft.prepare(argv))


def peak_alone(data, folder, config_file):
    """Of rank 0 as `plan --measure` runs it. `data` is the job from `launch.shortened`. Call it by `in_new_process`."""
    job = job_from(data)
    layout = layout_of(job, job.cluster.nodes, job.cluster.procs_per_node)
    os.environ.update(launch.environment(job, layout, Path(folder)))
    rank.write_placeholders(job, layout, Path(folder), Path(config_file))
    rank.join_alone(job, layout, Path(folder))
    return training_peak(lambda: rank.random_trainer(job, layout))


def in_new_process(function, *arguments):
    """A process can be rank 0 only once. Each is forked from one that has imported the libraries."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "deepspeed"])
    with ProcessPoolExecutor(1, context) as executor:
        return executor.submit(function, *arguments).result(600)
