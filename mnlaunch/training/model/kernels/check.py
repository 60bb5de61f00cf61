"""Compares a kernel with the eager code that it stands for, forward and backward, on the device that will run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Function = Callable[..., Tensor | Sequence[Tensor]]

# A compiler chooses its launch sizes for the first shapes that it sees, so these are of a real batch's order.
TOKENS = {"cpu": 128, "cuda": 2048}
_ROUNDINGS = 4  # of the 16-bit type, as a share of a result's norm
_FP32_TOLERANCE = 1e-4


@dataclass(frozen=True)
class Comparison:
    """`fused` gets random tensors of these `shapes` in the training dtype, and `eager` the same values in fp32."""

    name: str
    fused: Function
    eager: Function
    shapes: Sequence[Sequence[int]]
    constants: int = 0  # how many of the last tensors have no gradient

    def problem(self, device: torch.device, dtype: torch.dtype) -> str | None:
        try:
            error = self._error(device, dtype)
        except Exception as failure:
            return f"The {self.name} failed with {describe(failure)}"
        if error <= max(_ROUNDINGS * torch.finfo(dtype).eps, _FP32_TOLERANCE):
            return None
        return f"The {self.name} differs from eager code by {error:.1e} of its norm"

    def _error(self, device: torch.device, dtype: torch.dtype) -> float:
        generator = torch.Generator(device).manual_seed(0)  # training's own random numbers stay as they are
        inputs = [torch.randn(*shape, generator=generator, device=device).to(dtype) for shape in self.shapes]
        ours = self._results(self.fused, inputs)
        expected = self._results(self.eager, [each.float() for each in inputs])
        errors = [(one - other).norm() / other.norm() for one, other in zip(ours, expected, strict=True)]
        return float(torch.stack(errors).max())

    def _results(self, function: Function, inputs: list[Tensor]) -> list[Tensor]:
        """The outputs, and the inputs' gradients."""
        leaves = [each.detach().requires_grad_() for each in inputs[: len(inputs) - self.constants]]
        with torch.enable_grad():
            outputs = function(*leaves, *inputs[len(leaves) :])
        outputs = [outputs] if isinstance(outputs, Tensor) else list(outputs)
        generator = torch.Generator(inputs[0].device).manual_seed(1)
        upstream = [torch.randn(each.shape, generator=generator, device=each.device).to(each.dtype) for each in outputs]
        gradients = torch.autograd.grad(outputs, leaves, upstream) if leaves else ()
        return [each.detach().float() for each in (*outputs, *gradients)]


def tokens_for(device: torch.device) -> int:
    return TOKENS.get(device.type, TOKENS["cpu"])


def describe(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2]):.300}"
