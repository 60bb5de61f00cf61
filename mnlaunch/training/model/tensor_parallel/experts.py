"""A mixture of experts under TP: each rank routes a share of the tokens, and runs its own experts on all of them.

The block is a region like a dense MLP, so no token is sent to an expert: its input is already on every rank, and the
ranks' outputs are summed. A rank that gets no token runs the same steps on no rows, and so joins every collective and
gives every weight a gradient.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from peft.tuners.lora.layer import ParamWrapper
from torch import Tensor, nn

from mnlaunch.compat.transformers.experts import activation, grouped_mm
from mnlaunch.job.layout import shares
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.tensor_parallel import collectives
from mnlaunch.training.model.tensor_parallel.splits import Split, split_of

Routing = tuple[Tensor, Tensor, Tensor]  # a row per token: the logits, and the weights and numbers of its experts

_KERNEL_ALIGNMENT = 16  # bytes, of a matrix's rows


def unwrap(module: nn.Module) -> tuple[nn.Module, list[ParamWrapper]]:
    """The module under PEFT's wrappers, of which there is one for each of its `target_parameters`."""
    wrappers = []
    while isinstance(module, ParamWrapper):
        wrappers.append(module)
        module = module.base_layer
    return module, wrappers


def expert_splits(module: nn.Module, counts: tuple[int, ...]) -> Iterator[tuple[nn.Parameter, Split]]:
    """Each expert's weights and adapters stay together."""
    experts, wrappers = unwrap(module)
    for parameter in experts.parameters():
        yield parameter, Split(0, counts)
    for wrapper in wrappers:
        for adapter, rank in wrapper.r.items():
            # PEFT stores A as [expert, rank, input] and B as [output, rank, expert], each flattened to a matrix.
            yield wrapper.lora_A[adapter].weight, Split(0, tuple(count * rank for count in counts))
            yield wrapper.lora_B[adapter].weight, Split(1, counts, sections=rank)


def read_shard(parameter: nn.Parameter) -> Tensor:
    """This rank's part of a parameter. Experts that were left unfused in their files are read now."""
    experts = vars(parameter).pop("unfused", None)
    if experts is None:
        return parameter.data
    split = split_of(parameter)
    first = split.start(parameter.tp_mesh.tp.rank) if split else 0
    matrices = [matrix for expert in experts[first : first + len(parameter)] for matrix in expert]
    return torch.cat(matrices).view(parameter.shape)


def route_own_share(mesh: Mesh, router: Callable[[Tensor], Routing], hidden: Tensor) -> Routing:
    """One rank decides for each token. Copies of a 16-bit router differ by rounding, and would break ties differently.

    Every rank computes the same auxiliary loss from the logits, but only a part of the gradient of the weights.
    """
    tokens, group = Split(0, shares(len(hidden), mesh.tp.size)), mesh.tp.group
    logits, weights, chosen = router(tokens.take(hidden, mesh.tp.rank))
    return (
        collectives.gather(logits, tokens, group),
        collectives.enter(weights, group, tokens),
        collectives.all_gather(chosen, tokens, group),
    )


def run_own(module: nn.Module, first: int, count: int) -> list[nn.Module]:
    """Returns the modules that get the forward. PEFT's wrappers do too, so that adapters can be merged and unloaded."""
    experts, wrappers = unwrap(module)
    for layer in (experts, *wrappers):
        layer.num_experts = count
        layer.forward = _OwnExperts(layer, first, count)
    return [experts, *wrappers]


@dataclass(frozen=True)
class _Groups:
    """Consecutive rows belong to one expert."""

    sizes: list[int]
    ends: Tensor
    expert_of_row: Tensor

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """[rows, input] by [expert, input, output]."""
        aligned = all(size * rows.itemsize % _KERNEL_ALIGNMENT == 0 for size in matrices.shape[1:])
        if aligned and len(rows):
            return grouped_mm(rows, matrices, self.ends)
        return torch.cat([part @ matrix for part, matrix in zip(rows.split(self.sizes), matrices, strict=True)])


class _OwnExperts:
    """The forward of the experts `first` to `first + count`. Its result is their part of each token's sum."""

    def __init__(self, module: nn.Module, first: int, count: int) -> None:
        self.experts, self.wrappers = unwrap(module)
        self.first, self.count = first, count

    def __call__(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        slots, groups = self._assignments(chosen)
        tokens = slots // chosen.shape[1]
        gate_and_up = self._project("gate_up_proj", hidden[tokens], groups)
        outputs = self._project("down_proj", activation(self.experts, gate_and_up), groups)
        weighted = (outputs * weights.flatten()[slots, None]).to(hidden.dtype)
        return torch.zeros_like(hidden).index_put((tokens,), weighted, accumulate=True)

    def _assignments(self, chosen: Tensor) -> tuple[Tensor, _Groups]:
        """Where in `chosen` this rank's experts are, sorted by expert."""
        numbers, slots = (chosen.flatten() - self.first).sort(stable=True)
        bounds = torch.searchsorted(numbers, torch.arange(self.count + 1, device=chosen.device), out_int32=True)
        on_host = bounds.cpu()  # the layer's one wait for the device, which spares it the other ranks' rows
        own = slice(int(on_host[0]), int(on_host[-1]))
        return slots[own], _Groups(on_host.diff().tolist(), bounds[1:] - bounds[0], numbers[own])

    def _project(self, name: str, rows: Tensor, groups: _Groups) -> Tensor:
        weight = getattr(self.experts, name)
        outputs = groups.multiply(rows, weight if self.experts.is_transposed else weight.mT)
        if self.experts.has_bias:
            outputs = outputs + getattr(self.experts, f"{name}_bias")[groups.expert_of_row]
        # PEFT would add B A to the weights, at the cost of a copy of them and of their whole gradient.
        for wrapper, adapter in self._active_adapters(name):
            down = wrapper.lora_A[adapter].weight.unflatten(0, (self.count, -1)).mT
            up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, self.count)).permute(2, 1, 0).contiguous()
            outputs = outputs + groups.multiply(groups.multiply(rows, down), up) * wrapper.scaling[adapter]
        return outputs

    def _active_adapters(self, name: str) -> Iterator[tuple[ParamWrapper, str]]:
        for wrapper in self.wrappers:
            if wrapper.parameter_name == name and not wrapper.disable_adapters and not wrapper.merged:
                yield from ((wrapper, adapter) for adapter in wrapper.active_adapters if adapter in wrapper.lora_A)
