"""Lets one process be rank 0 of a world that does not exist: its launch, and torch's fake process group."""

import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from mnlaunch.compat.targets import Target
from mnlaunch.compat.torch.distributed import reduce_scatter_single

_STORE = Target("torch.testing._internal.distributed.fake_pg:FakeStore")  # its module registers the backend
Target("torch.distributed.run:run", "args")


def launch_environment(arguments: list[str]) -> dict[str, str]:
    """The variables that `accelerate launch ARGUMENTS` would hand to torchrun. Nothing is started."""
    from accelerate.commands.launch import launch_command, launch_command_parser

    environment: dict[str, str] = {}
    with mock.patch("torch.distributed.run.run", lambda _: environment.update(os.environ)):
        launch_command(launch_command_parser().parse_args(arguments))
    return environment


def join(world_size: int) -> None:
    """Makes this process rank 0 of a fake world, whose collectives fill their outputs from this rank's own input."""
    dist.init_process_group("fake", rank=0, world_size=world_size, store=_STORE.get()())
    received = torch.zeros(1)
    reduce_scatter_single(received, torch.ones(world_size))
    if not received.item():
        _fill_outputs()


def _fill_outputs() -> None:
    """Older releases leave these outputs uninitialised, and a NaN there would make the optimizer skip its steps."""

    def first_shard(output: Tensor, full: Tensor) -> None:
        output.copy_(full.flatten()[: output.numel()].view_as(output))

    def first_of_each(outputs: list[Tensor], shards: list[list[Tensor]]) -> None:
        for output, (first, *_) in zip(outputs, shards, strict=True):
            output.copy_(first)

    _before("_reduce_scatter_base", first_shard)
    _before("alltoall_base", first_shard)
    _before("reduce_scatter", first_of_each)


def _before(name: str, fill: Callable[[Any, Any], None]) -> None:
    """Makes the collective `name` call `fill(output, input)` first."""
    collective = getattr(dist.ProcessGroup, name)

    def filling(group: dist.ProcessGroup, output: object, given: object, *args: Any, **kwargs: Any) -> dist.Work:
        with torch.no_grad():
            fill(output, given)
        return collective(group, output, given, *args, **kwargs)

    setattr(dist.ProcessGroup, name, filling)
