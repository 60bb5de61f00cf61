"""What an attention module needs besides its shards, to run with only this rank's heads."""

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from transformers import PreTrainedConfig

from mnlaunch.training.model.tensor_parallel import collectives
from mnlaunch.training.model.tensor_parallel.plan import ModulePlan

# Attributes through which attention modules, and their convolutions, know their own width.
_WIDTHS = (
    *("num_heads", "n_heads", "num_attention_heads", "num_key_value_heads", "split_size"),
    *("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim"),
    *("in_channels", "out_channels", "groups"),
)


class _OwnHeads:
    """The model's config, later changes included, with one rank's number of heads."""

    def __init__(self, config: PreTrainedConfig, heads: int) -> None:
        self.whole, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "whole"), name)


def resize(plan: ModulePlan, rank: int) -> None:
    attention, region = plan.module, plan.region
    for module in (attention, *plan.children(region.convolutions).values()):
        for name in _WIDTHS:
            if hasattr(module, name):
                own = plan.sizes(getattr(module, name))[rank]
                setattr(module, name, max(own, 1))  # a KV head that ranks share
    if plan.kv_head_of_rank:
        attention.num_key_value_groups = plan.counts[rank]
    if region.reads_heads_from_config:
        attention.config = _OwnHeads(attention.config, plan.counts[rank])


def select(whole: Tensor, slices: list[slice]) -> Tensor:
    return torch.cat([whole[..., own] for own in slices], -1)


def norm_across_heads(norm: nn.Module, width: int, group: ProcessGroup, shard: Tensor) -> Tensor:
    """An RMSNorm over `width` features, of which this rank has a shard. One number a token crosses the group."""
    values = shard.float()
    own_squares = values.square().sum(-1, keepdim=True)
    squares = collectives.enter(collectives.leave(own_squares, group), group)  # a sum, and so is its gradient
    normalized = values * torch.rsqrt(squares / width + norm.variance_epsilon)
    return (norm.weight * normalized).to(shard.dtype)
