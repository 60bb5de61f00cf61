"""DeepSpeed takes no parameter group that trains nothing, and a script's schedule has a rate for each group."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def drop_idle_groups(optimizer: Optimizer, scheduler: object) -> None:
    """Leaves the optimizer only its trained parameters. `scheduler`, if there is one, still finds every group."""
    idle = {}
    for index, group in enumerate(optimizer.param_groups):
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
        if not group["params"]:
            idle[index] = group
    if idle:
        optimizer.param_groups = [group for group in optimizer.param_groups if group["params"]]
        _point_at(scheduler, _WithIdleGroups(optimizer, idle))


class _WithIdleGroups:
    """The optimizer as its schedule knew it. The groups are looked up each time, since a resume replaces them."""

    def __init__(self, optimizer: Optimizer, idle: dict[int, dict[str, Any]]) -> None:
        self._optimizer = optimizer
        self._idle = idle

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = list(self._optimizer.param_groups)
        for index, group in self._idle.items():
            groups.insert(index, group)
        return groups

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)


def _point_at(scheduler: object, optimizer: _WithIdleGroups) -> None:
    if not isinstance(scheduler, LRScheduler):
        return
    vars(scheduler)["optimizer"] = optimizer
    for value in vars(scheduler).values():
        if isinstance(value, list | tuple):  # the parts of a SequentialLR
            for part in value:
                _point_at(part, optimizer)
