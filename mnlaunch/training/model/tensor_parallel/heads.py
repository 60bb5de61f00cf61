"""What an attention module needs besides its shards, to run with only this rank's heads."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from mnlaunch.training.model.tensor_parallel import collectives
from mnlaunch.training.model.tensor_parallel.plan import BlockPlan

# Attributes through which attention modules, and their convolutions, know their own width.
_WIDTHS = (
    *("num_heads", "n_heads", "num_attention_heads", "num_key_value_heads", "split_size"),
    *("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"),
    *("in_channels", "out_channels", "groups"),
)


class _ConfigWithOwnHeads:
    """A view of the model's config, later changes included, that has one rank's number of heads."""

    def __init__(self, config: PreTrainedConfig, heads: int) -> None:
        self.full = config
        self.num_attention_heads = heads

    def __getattr__(self, name: str) -> object:
        # `self.full` would recurse in a copy that has no attributes yet.
        return getattr(object.__getattribute__(self, "full"), name)


def resize(plan: BlockPlan, rank: int) -> None:
    """Tells an attention module how many heads and features it has on this rank."""
    attention = plan.module
    convolutions = plan.children(plan.block.convolutions).values()
    for module in (attention, *convolutions):
        for name in _WIDTHS:
            if hasattr(module, name):
                own = plan.sizes(getattr(module, name))[rank]
                setattr(module, name, max(own, 1))  # a share of a KV head would round down to none
    if plan.kv_head_of_rank:
        attention.num_key_value_groups = plan.counts[rank]
    if plan.block.reads_heads_from_config:
        attention.config = _ConfigWithOwnHeads(attention.config, plan.counts[rank])


def select(full: Tensor, slices: list[slice]) -> Tensor:
    """The features that this rank uses, of a projection that it holds in full."""
    return torch.cat([full[..., own] for own in slices], -1)


def norm_across_heads(norm: Any, width: int, group: collectives.Group, shard: Tensor) -> Tensor:
    """The forward of an RMSNorm over `width` features, of which this rank has a shard.

    The ranks exchange only each token's sum of squares.
    """
    values = shard.float()
    own_squares = values.square().sum(-1, keepdim=True)
    squares = collectives.enter(collectives.leave(own_squares, group), group)  # a sum, and so is its gradient
    normalized = values * torch.rsqrt(squares / width + norm.variance_epsilon)
    return (norm.weight * normalized).to(shard.dtype)
