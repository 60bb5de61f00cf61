"""Leaves the vision tower out of an optimizer step whose rows have no image, as one process does.

There the tower gets no gradient, so the optimizer skips it: no weight decay, no momentum, and no count of Adam's steps.
On the ranks, the blank image gives it a gradient of zero, with which all three would go on.
"""

from collections.abc import Collection

from torch import Tensor, nn
from torch.optim import Optimizer

_MARK = "is_vision_tower"  # the key that marks the tower's parameter groups


class TowerSteps:
    """Hides the tower's gradients from the optimizer while `has_images` is false.

    ZeRO steps each parameter group as one flat tensor, so the tower's parameters get groups of their own.

    Attributes:
        has_images: Whether any rank has a real image in the running step.
        is_attached: Whether it has been given an optimizer.
    """

    def __init__(self) -> None:
        self.has_images = True
        self.is_attached = False
        self._hidden: list[tuple[Tensor, Tensor | None]] = []

    def attach(self, optimizer: Optimizer, tower: Collection[nn.Parameter]) -> None:
        """Call it for a new optimizer, before it has a schedule or an engine."""
        groups = []
        for group in optimizer.param_groups:
            groups.append(group | {"params": [each for each in group["params"] if each not in tower]})
            groups.append(group | {"params": [each for each in group["params"] if each in tower], _MARK: True})
        optimizer.param_groups[:] = [group for group in groups if group["params"]]
        optimizer.register_step_pre_hook(self._hide_gradients)
        optimizer.register_step_post_hook(self._restore_gradients)
        self.is_attached = True

    def _hide_gradients(self, optimizer: Optimizer, *_: object) -> None:
        if self.has_images:
            return
        for group in optimizer.param_groups:
            if group.get(_MARK):
                for tensor in group["params"]:
                    self._hidden.append((tensor, tensor.grad))
                    tensor.grad = None

    def _restore_gradients(self, *_: object) -> None:
        """DeepSpeed goes on to free them, or keeps them as buffers."""
        while self._hidden:
            tensor, gradient = self._hidden.pop()
            tensor.grad = gradient
