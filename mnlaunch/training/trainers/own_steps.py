"""Watches, under TP, the steps of a Trainer whose code mnlaunch does not know."""

from contextlib import nullcontext
from typing import Any

from torch import Tensor

from mnlaunch.compat.torch.distributed import watching_default_group
from mnlaunch.training import script_checks
from mnlaunch.training.process import this_rank

_HARMLESS = ("barrier", "broadcast", "broadcast_object_list", "get_rank", "get_backend")


class WatchesOwnSteps:
    """Goes first among a class's bases, so that it wraps the script's own methods."""

    def training_step(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        """An own step may sample before it calls Trainer's, or never call that. So the micro-batch begins here."""
        is_watched = self.mesh.tp.size > 1 and not this_rank.has_stepped
        with watching_default_group(_refuse_in_script) if is_watched else nullcontext():
            return self.run_micro_batch(super().training_step, *args, **kwargs)  # type: ignore[misc]

    def _prepare_inputs(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = super()._prepare_inputs(*args, **kwargs)  # type: ignore[misc]
        self.guard.check_inputs(inputs, self.state.global_step + 1)
        return inputs


def _refuse_in_script(function: str, calling_file: str) -> None:
    if function not in _HARMLESS and script_checks.is_scripts_file(calling_file):
        message = f"torch.distributed.{function} counts every rank, but the ranks of a TP group have the same rows."
        fix = "use the gather, reduce and num_processes of the Trainer's accelerator, or set parallel.tp to 1."
        raise script_checks.refusal(message, fix)
