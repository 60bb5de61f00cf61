"""Two streams of random numbers: one that a TP group shares, and one per rank for what is split."""

import torch

from mnlaunch.training.mesh import Mesh


class Streams:
    """Ranks draw unequal amounts for their split activations, which must not move the shared stream.

    The private seed is drawn from the CPU's generator. Activation checkpointing rewinds that one, so a layer that is
    computed again sees the same masks.
    """

    def __init__(self, mesh: Mesh) -> None:
        device = mesh.device
        if device.type == "cuda":
            torch.cuda.init()  # which creates the generators
        self._generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        self._offset = mesh.tp_rank
        self._shared_state: torch.Tensor | None = None

    def go_private(self) -> None:
        if self._shared_state is None:
            seed = int(torch.randint(1 << 30, ()))
            self._shared_state = self._generator.get_state()
            self._generator.manual_seed(seed + self._offset)

    def go_shared(self) -> None:
        if self._shared_state is not None:
            self._generator.set_state(self._shared_state)
            self._shared_state = None
