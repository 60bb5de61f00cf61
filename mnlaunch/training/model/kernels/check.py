"""Compares a kernel with the eager code that it replaces, forward and backward, on the device that will run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Function = Callable[..., Tensor | Sequence[Tensor]]

# A compiler chooses its launch sizes for the first shapes that it sees, so these are of a real batch's order.
TOKENS = {"cpu": 128, "cuda": 2048}
# How far a result may differ, as a share of its norm: so many roundings in 16 bits, or a fixed share in fp32.
_ROUNDINGS = 4
_FP32_TOLERANCE = 1e-4


@dataclass(frozen=True)
class KernelCheck:
    """A check of one kernel against eager code, on random tensors.

    Attributes:
        name: What a message calls the kernel.
        fused: The kernel. It gets the tensors in the training dtype.
        eager: The reference. It gets the same values in fp32.
        shapes: The shape of each tensor.
        constants: How many of the last tensors have no gradient.
    """

    name: str
    fused: Function
    eager: Function
    shapes: Sequence[Sequence[int]]
    constants: int = 0

    def problem(self, device: torch.device, dtype: torch.dtype) -> str | None:
        """Runs the check. Returns a sentence on how the kernel failed or differs, or None if it agrees."""
        try:
            error = self._error(device, dtype)
        except Exception as failure:
            return f"The {self.name} failed with {describe(failure)}"
        if error <= max(_ROUNDINGS * torch.finfo(dtype).eps, _FP32_TOLERANCE):
            return None
        return f"The {self.name} differs from eager code by {error:.1e} of its norm"

    def _error(self, device: torch.device, dtype: torch.dtype) -> float:
        """The largest relative difference in an output or a gradient."""
        generator = torch.Generator(device).manual_seed(0)  # training's own random numbers stay as they are
        inputs = [_random(shape, dtype, device, generator) for shape in self.shapes]
        ours = self._results(self.fused, inputs)
        expected = self._results(self.eager, [each.float() for each in inputs])
        errors = [(one - other).norm() / other.norm() for one, other in zip(ours, expected, strict=True)]
        return float(torch.stack(errors).max())

    def _results(self, function: Function, inputs: list[Tensor]) -> list[Tensor]:
        """The outputs, and then the inputs' gradients, in fp32."""
        trained = len(inputs) - self.constants
        leaves = [each.detach().requires_grad_() for each in inputs[:trained]]
        with torch.enable_grad():
            returned = function(*leaves, *inputs[trained:])
        results = [returned] if isinstance(returned, Tensor) else list(returned)
        if leaves:
            generator = torch.Generator(inputs[0].device).manual_seed(1)
            upstream = [_random(output.shape, output.dtype, output.device, generator) for output in results]
            results += torch.autograd.grad(results, leaves, upstream)
        return [each.detach().float() for each in results]


def _random(shape: Sequence[int], dtype: torch.dtype, device: torch.device, generator: torch.Generator) -> Tensor:
    """Drawn in fp32, so that every dtype gets the same values to within its rounding."""
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def tokens_for(device: torch.device) -> int:
    """How many tokens a comparison on this device has."""
    return TOKENS.get(device.type, TOKENS["cpu"])


def describe(error: Exception) -> str:
    """An error's type and the start of its text, on one line. A compiler's errors run to pages."""
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: {' '.join(lines[:2]):.300}"
