"""Runs on each rank of the pool: trains with the built-in SFT, and measures what `plan` estimates."""

import time
from contextlib import ExitStack
from dataclasses import asdict
from itertools import pairwise
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from mnlaunch.training import sft

# Where DeepSpeed's optimizers keep gradients that are no longer a parameter's `.grad`.
GRADIENT_STORES = ("averaged_gradients", "all_grad_tensors", "grad_partitions_flat_buffer")


def storages(value):
    """The bytes of each distinct block of memory under the tensors in `value`."""
    if isinstance(value, torch.Tensor):
        return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return {address: size for child in children for address, size in storages(child).items()}


class Probe(TrainerCallback):
    def __init__(self, trainer):
        self.trainer, self.found, self.marks = trainer, {"gradients": 0}, []
        # Hooks, since a Trainer whose compute_loss has been replaced is not balanced.
        trainer.model.register_forward_pre_hook(self.watch_forward)

    def watch_forward(self, *_):
        saved = {}

        def pack(tensor):
            if not isinstance(tensor, torch.nn.Parameter) and not isinstance(tensor._base, torch.nn.Parameter):
                saved.update(storages(tensor))
            return tensor

        # The watch ends with the last layer: under it, TRL's loss would lose ZeRO-3's marks on the head.
        def finish(module, inputs, output):
            pack(output[0])
            watching.close()
            self.found["activations"] = sum(saved.values())

        if torch.is_grad_enabled() and not self.trainer.state.global_step:  # hooks cost time, so one step is watched
            watching = ExitStack()
            watching.callback(self.trainer.model.get_decoder().register_forward_hook(finish).remove)
            watching.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor))

    def on_train_begin(self, *args, **kwargs):
        engine = self.trainer.deepspeed
        step = engine._take_model_step

        def watched_step(*arguments):
            self.count_gradients()
            step(*arguments)

        engine._take_model_step = watched_step

    def count_gradients(self, *args, **kwargs):
        engine = self.trainer.deepspeed
        stores = [getattr(engine.optimizer, name, None) for name in GRADIENT_STORES]
        held = storages([[parameter.grad for parameter in engine.module.parameters()], stores])
        self.found["gradients"] = max(self.found["gradients"], sum(held.values()))

    on_substep_end = count_gradients

    def on_step_end(self, *args, **kwargs):
        dist.barrier()
        sent = int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())
        self.marks.append((sent, time.perf_counter(), time.process_time()))
        dist.barrier()

    def states(self):
        engine = self.trainer.deepspeed
        models = filter(None, [engine.module, getattr(self.trainer, "ref_model", None)])
        weights = storages([getattr(each, "ds_tensor", each) for model in models for each in model.parameters()])
        weights |= storages([buffer for name, buffer in engine.module.named_buffers() if ".quantized." in name])
        adam = engine.basic_optimizer
        masters = [getattr(engine.optimizer, "fp32_partitioned_groups_flat", None), list(adam.state)]
        return weights, storages([masters, list(adam.state.values())])

    def results(self):
        weights, optimizer = self.states()
        # The first step warms up, and the last also checks that the replicas agree.
        steps = [[new - old for old, new in zip(*pair, strict=True)] for pair in pairwise(self.marks[:-1])]
        return {
            **self.found,
            "weights": sum(weights.values()),
            "optimizer": sum(size for address, size in optimizer.items() if address not in weights),
            "steps": steps,
            "room": asdict(self.trainer.room),
        }


class FSDP2Probe(Probe):
    def on_train_begin(self, *args, **kwargs):
        pass

    def on_substep_end(self, *args, **kwargs):
        pass

    def on_pre_optimizer_step(self, *args, **kwargs):
        gradients = [each.grad.to_local() for each in self.trainer.model.parameters() if each.grad is not None]
        self.found["gradients"] = sum(storages(gradients).values())

    def states(self):
        weights = storages([parameter.to_local().detach() for parameter in self.trainer.model.parameters()])
        return weights, storages(list(self.trainer.engine.optimizer.state.values()))


def measure(argv):
    trainer = sft.prepare(argv)
    probe = (FSDP2Probe if trainer.engine.name == "fsdp2" else Probe)(trainer)
    trainer.add_callback(probe)
    trainer.train()
    return probe.results()
