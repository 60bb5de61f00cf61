"""A mixture of experts under TP: each rank routes a share of the tokens, and runs its own experts on all of them.

The mixture is a TP block like a dense MLP, so no token is sent to an expert: its input is already on every rank, and
the ranks' outputs are summed. A rank that gets no token runs the same steps on no rows, and so joins every collective
and gives every weight a gradient. A shared expert is split by feature, and its partial result joins the same sum.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from mnlaunch.compat.transformers.experts import ALIGNMENT, activation, grouped_mm, take_unfused
from mnlaunch.families.experts import DOWN, GATE_UP
from mnlaunch.job.layout import shares
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel import collectives
from mnlaunch.training.model.tensor_parallel.splits import Split, mesh_of_shard, split_of

# What transformers' routers return, with a row for each token: the logits, and the weights and numbers of its experts.
Routing = tuple[Tensor, Tensor, Tensor]


class Unwrapped(NamedTuple):
    """A module of transformers, and PEFT's wrappers around it: one for each of its `target_parameters`."""

    module: Any
    wrappers: list[ParamWrapper]


def unwrap(module: nn.Module) -> Unwrapped:
    """Takes PEFT's parameter wrappers off a router or a module of experts."""
    wrappers = []
    while isinstance(module, ParamWrapper):
        wrappers.append(module)
        module = module.base_layer
    return Unwrapped(module, wrappers)


def expert_splits(module: nn.Module, counts: tuple[int, ...]) -> Iterator[tuple[nn.Parameter, Split]]:
    """Each parameter of the experts and their adapters, with the split that gives rank r `counts[r]` experts."""
    experts, wrappers = unwrap(module)
    for parameter in experts.parameters():
        yield parameter, Split(0, counts)
    for wrapper in wrappers:
        for adapter, rank in wrapper.r.items():
            # PEFT stores A as [expert, rank, input] and B as [output, rank, expert], each flattened to a matrix.
            yield wrapper.lora_A[adapter].weight, Split(0, tuple(count * rank for count in counts))
            yield wrapper.lora_B[adapter].weight, Split(1, counts, sections=rank)


def read_shard(parameter: nn.Parameter) -> Tensor:
    """The values of this rank's part of a parameter. Experts that were left unfused in their files are read now."""
    experts = take_unfused(parameter)
    if experts is None:
        return parameter.data
    split = split_of(parameter)
    first = split.start(mesh_of_shard(parameter).tp.rank) if split else 0
    matrices: list[Tensor] = []
    for projections in experts[first : first + len(parameter)]:
        matrices += projections
    return torch.cat(matrices).view(parameter.shape)


def route_own_share(mesh: Mesh, router: Callable[[Tensor], Routing], hidden: Tensor) -> Routing:
    """A router's forward under TP: each rank routes its share of the tokens, and all get every token's routing.

    One rank must decide for each token, since copies of a 16-bit router differ by rounding and would break ties
    differently.
    """
    hidden = hidden.flatten(0, -2)  # some mixtures leave this to their router
    tokens = Split(0, shares(len(hidden), mesh.tp.size))
    logits, weights, chosen = router(tokens.take(hidden, mesh.tp.rank))
    return (
        collectives.gather(logits, tokens, mesh.tp.group),  # every rank computes the same auxiliary loss from these
        collectives.enter(weights, mesh.tp.group, tokens),  # but only a part of the gradient of these
        collectives.all_gather(chosen, tokens, mesh.tp.group),
    )


def run_own(module: nn.Module, first: int, count: int) -> list[nn.Module]:
    """Gives a module of experts the forward that runs only `count` of them, from number `first` on.

    Returns:
        The modules that got that forward. PEFT's wrappers get it too, so that adapters can be merged and unloaded.
    """
    experts, wrappers = unwrap(module)
    layers = [experts, *wrappers]
    for layer in layers:
        layer.num_experts = count
        layer.forward = _OwnExperts(layer, first, count)
    return layers


@dataclass(frozen=True)
class _Groups:
    """Rows that are sorted by expert.

    Attributes:
        sizes: How many rows each expert has, on the host.
        ends: The row at which each expert's end, on the device.
        expert_of_row: Each row's expert, counted from this rank's first.
    """

    sizes: list[int]
    ends: Tensor
    expert_of_row: Tensor

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies [rows, inputs] by [experts, inputs, outputs], each row by its own expert's matrix."""
        # At other widths the kernel would need a padded copy of every weight, and a loop needs none.
        has_aligned_widths = all(size * rows.itemsize % ALIGNMENT == 0 for size in matrices.shape[1:])
        if has_aligned_widths and len(rows):
            return grouped_mm(rows, matrices, self.ends)
        products = [part @ matrix for part, matrix in zip(rows.split(self.sizes), matrices, strict=True)]
        return torch.cat(products)


class _OwnExperts:
    """The forward of the experts `first` to `first + count`. Its result is their part of each token's sum."""

    def __init__(self, module: nn.Module, first: int, count: int) -> None:
        self.experts, self.wrappers = unwrap(module)
        self.first = first
        self.count = count

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """`hidden` is [tokens, features]. `chosen` and `weights` are [tokens, experts for a token]."""
        slots, groups = self._assignments(chosen)
        tokens = slots // chosen.shape[1]
        gate_and_up = self._project(GATE_UP, hidden[tokens], groups)
        outputs = self._project(DOWN, activation(self.experts, gate_and_up), groups)
        weighted = (outputs * weights.flatten()[slots, None]).to(hidden.dtype)
        return torch.zeros_like(hidden).index_put((tokens,), weighted, accumulate=True)

    def _assignments(self, chosen: Tensor) -> tuple[Tensor, _Groups]:
        """The places in the flattened `chosen` that name this rank's experts, sorted by expert, and their groups."""
        numbers, slots = (chosen.flatten() - self.first).sort(stable=True)
        bounds = torch.searchsorted(numbers, torch.arange(self.count + 1, device=chosen.device), out_int32=True)
        on_host = bounds.cpu()  # the layer's one wait for the device, which spares it the other ranks' rows
        own = slice(int(on_host[0]), int(on_host[-1]))
        groups = _Groups(sizes=on_host.diff().tolist(), ends=bounds[1:] - bounds[0], expert_of_row=numbers[own])
        return slots[own], groups

    def _project(self, name: str, rows: Tensor, groups: _Groups) -> Tensor:
        """Applies the projection `name` of each row's expert, with its bias and adapters."""
        weight = getattr(self.experts, name)
        outputs = groups.multiply(rows, weight if self.experts.is_transposed else weight.mT)
        if self.experts.has_bias:
            outputs = outputs + getattr(self.experts, f"{name}_bias")[groups.expert_of_row]
        # PEFT would add B A to the weights, at the cost of a copy of them and of their full gradient.
        for wrapper, adapter in self._active_adapters(name):
            down = wrapper.lora_A[adapter].weight.unflatten(0, (self.count, -1)).mT
            up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, self.count)).permute(2, 1, 0).contiguous()
            update = groups.multiply(groups.multiply(rows, down), up)
            outputs = outputs + update * wrapper.scaling[adapter]
        return outputs

    def _active_adapters(self, name: str) -> Iterator[tuple[ParamWrapper, str]]:
        for wrapper in self.wrappers:
            if wrapper.parameter_name != name or wrapper.disable_adapters or wrapper.merged:
                continue
            for adapter in wrapper.active_adapters:
                if adapter in wrapper.lora_A:
                    yield wrapper, adapter
