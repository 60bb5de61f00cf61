"""Autocast for custom autograd functions, whose backward pass runs outside it and so needs operands that are cast."""

import torch
from torch import Tensor


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product with this tensor runs: autocast's if that is on, and else its own."""
    device = tensor.device.type
    if torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype
