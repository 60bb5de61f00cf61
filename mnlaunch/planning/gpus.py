"""The GPU models whose speed `plan` knows."""

import re
from typing import NamedTuple

PCIE = 20e9  # bytes a second between two GPUs without a link of their own


class GpuModel(NamedTuple):
    """One kind of GPU.

    Attributes:
        name: The part of the driver's name for it that tells it from the others.
        gib: Its memory, in the usual variant.
        flops: The dense 16-bit operations a second that training sustains: 40% to 55% of the data sheet's peak.
        memory_rate: The bytes a second that training moves through its memory: about 60% of the peak.
        link: The bytes a second between two of them in a node.
    """

    name: str
    gib: int
    flops: float
    memory_rate: float
    link: float


MODELS = {
    model.name: model
    for model in (
        GpuModel("B200", 180, 900e12, 4.8e12, 400e9),
        GpuModel("H200", 140, 400e12, 2.9e12, 200e9),
        GpuModel("H100", 80, 400e12, 2e12, 200e9),
        GpuModel("H800", 80, 400e12, 2e12, 150e9),
        GpuModel("H20", 96, 80e12, 2.4e12, 200e9),
        GpuModel("A100", 80, 170e12, 1.2e12, 150e9),
        GpuModel("A800", 80, 170e12, 1.2e12, 120e9),
        GpuModel("L40S", 45, 160e12, 0.5e12, PCIE),
        GpuModel("A6000", 48, 85e12, 0.45e12, PCIE),
        GpuModel("A40", 45, 80e12, 0.4e12, PCIE),
        GpuModel("V100", 32, 60e12, 0.55e12, 80e9),
        GpuModel("5090", 32, 115e12, 1.1e12, PCIE),
        GpuModel("4090", 24, 90e12, 0.6e12, PCIE),
        GpuModel("3090", 24, 39e12, 0.55e12, PCIE),
        GpuModel("A10", 22, 55e12, 0.35e12, PCIE),
        GpuModel("A10G", 22, 38e12, 0.35e12, PCIE),
        GpuModel("L4", 22, 50e12, 0.18e12, PCIE),
        GpuModel("T4", 15, 25e12, 0.19e12, PCIE),
    )
}
# What a GPU of an unknown model is taken to be: the first of these whose GiB it does not exceed, or else an H100.
_BY_MEMORY = ((16, "T4"), (24, "4090"), (32, "V100"), (40, "A100"), (48, "L40S"))


def model_named(name: str) -> GpuModel | None:
    """The model in a name such as `a100`, `RTX4090` or `NVIDIA H100 80GB HBM3`. None for a MIG instance."""
    words = re.findall(r"[A-Z0-9]+", name.upper().replace("RTX", " "))
    if "MIG" in words:
        return None
    return next((MODELS[word] for word in words if word in MODELS), None)


def likely_model(gib: float) -> GpuModel:
    """A common GPU with about this much memory."""
    return MODELS[next((name for most, name in _BY_MEMORY if gib <= most), "H100")]
