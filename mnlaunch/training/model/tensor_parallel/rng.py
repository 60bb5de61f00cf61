"""Two RNG states, as in Megatron: one that a TP group shares, and one per rank for sharded activations."""

import torch

from mnlaunch.training.mesh import Mesh


class RNGTracker:
    """Switches the device's generator between the two states.

    Ranks draw unequal amounts for their shards, which must not advance the shared state.

    The local seed is drawn from the CPU's generator. Activation checkpointing rewinds that one, so a layer that is
    recomputed sees the same masks.
    """

    def __init__(self, mesh: Mesh) -> None:
        if mesh.device.type == "cuda":
            torch.cuda.init()  # which creates the generators
            self._generator = torch.cuda.default_generators[mesh.device.index]
        else:
            self._generator = torch.default_generator
        self._offset = mesh.tp.rank
        self._shared_state: torch.Tensor | None = None  # put aside while the local state is in use

    def use_local(self) -> None:
        """From now on, each rank draws its own numbers."""
        if self._shared_state is None:
            seed = int(torch.randint(1 << 30, ()))
            self._shared_state = self._generator.get_state()
            self._generator.manual_seed(seed + self._offset)

    def use_shared(self) -> None:
        """From now on, the ranks draw the same numbers again."""
        if self._shared_state is not None:
            self._generator.set_state(self._shared_state)
            self._shared_state = None
