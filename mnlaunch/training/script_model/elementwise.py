"""Finds out, by trying it, whether an optimizer that a script has written takes the same steps on shards."""

import copy
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# `mnlaunch.validation.options` knows their optimizers by name.
_KNOWN_PACKAGES = ("torch.", "transformers.", "deepspeed.", "bitsandbytes.", "torchao.")
_SHAPE = (8, 12)
_STEPS = 6


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether a matrix gets the same values as its two flat halves do on two ranks. The optimizer is unchanged."""
    if type(optimizer).__module__.startswith(_KNOWN_PACKAGES):
        return True
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(_SHAPE, generator=generator).to(device)
    # One half's gradients are larger, which shows any use of a norm.
    scale = torch.linspace(0.1, 2, start.numel()).view(_SHAPE)
    gradients = [(scale * (1 + torch.randn(_SHAPE, generator=generator))).to(device) for _ in range(_STEPS)]
    for group in optimizer.param_groups:
        if _names_its_parameters(group):
            return False
        try:
            full = _update(optimizer, group, start, gradients)
            halves = [
                _update(optimizer, group, start.view(2, -1)[half], [each.view(2, -1)[half] for each in gradients])
                for half in (0, 1)
            ]
        except Exception:  # it needs a matrix, or the model's own parameters
            return False
        if not (torch.cat(halves) - full.flatten()).norm() < 1e-3 * full.norm():
            return False
    return True


def _names_its_parameters(group: dict[str, Any]) -> bool:
    """LoRA-FA does, to pair an adapter's two matrices. A trial with one parameter would not show that."""
    lists = [value for name, value in group.items() if isinstance(value, list) and name != "param_names"]
    return any(isinstance(entry, str) for each in lists for entry in each)


def _update(optimizer: Optimizer, group: dict[str, Any], start: Tensor, gradients: list[Tensor]) -> Tensor:
    """By how much a new optimizer of the same kind, with one group's settings, changes a tensor."""
    parameter = nn.Parameter(start.double())
    settings = copy.deepcopy({name: value for name, value in group.items() if name != "params"})
    if "lr" in settings and not settings["lr"]:  # a warm-up starts at 0
        settings["lr"] = 1e-3
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=[{**settings, "params": [parameter]}], state=defaultdict(dict))
    vars(twin).pop("step", None)  # a schedule's wrapper, which steps the real one
    for gradient in gradients:
        parameter.grad = gradient.double()
        twin.step()
    return parameter.detach() - start
