"""What TP records on the modules that it splits, for the kernels, the tiled MLP and the monitors to read.

The values are plain attributes, so they follow a module through a change of class, and stay out of its state dict.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Protocol

from torch import nn

from mnlaunch.training.model.tensor_parallel.splits import Split


class SequenceState(Protocol):
    """What the TP blocks of one model share while it runs.

    Attributes:
        sequence: How the activations between blocks are split. None without sequence parallelism.
    """

    sequence: Split | None


def mark_block(module: nn.Module, state: SequenceState, heads: int | None) -> None:
    """Records that a module is a TP block. `heads` is how many this rank has, if the block is an attention."""
    vars(module)["tp_parallelizer"] = state
    if heads is not None:
        vars(module)["tp_heads"] = heads


def sequence_state(module: nn.Module) -> SequenceState | None:
    """The state that a TP block reads when it is called. None for a module that is not one."""
    return vars(module).get("tp_parallelizer")


def own_heads(attention: nn.Module) -> int | None:
    """This rank's number of query heads. None if TP has not split the module by head."""
    return vars(attention).get("tp_heads")


def mark_sharded_outputs(module: nn.Module, sharded: Iterable[nn.Module]) -> None:
    """Records on `module` the modules in it whose outputs differ between the ranks of a TP group."""
    vars(module)["tp_split_outputs"] = tuple(sharded)


def sharded_outputs(module: nn.Module) -> tuple[nn.Module, ...]:
    """The modules that `mark_sharded_outputs` has recorded on this one."""
    return vars(module).get("tp_split_outputs", ())


@contextmanager
def scoring_own_shard(head: nn.Module) -> Iterator[None]:
    """Inside, TP adds no collective to a call of the output head, whose `forward` then does its own exchange."""
    vars(head)["scores_own_shard"] = True
    try:
        yield
    finally:
        vars(head)["scores_own_shard"] = False


def scores_own_shard(head: nn.Module) -> bool:
    """Whether the head is inside `scoring_own_shard`."""
    return vars(head).get("scores_own_shard", False)
