"""Keeps accelerate's own FSDP code away from a model that mnlaunch shards."""

import os

from accelerate import Accelerator, PartialState
from accelerate.state import is_initialized

from mnlaunch.compat.targets import Target

_RESET_STATE = Target("accelerate.state:AcceleratorState._reset_state", "reset_partial_state")
Target("accelerate:Accelerator.__init__", uses="ACCELERATE_USE_FSDP ACCELERATE_USE_PARALLELISM_CONFIG native_amp")
Target("accelerate:Accelerator.prepare_model", uses="_is_accelerate_prepared")
Target("accelerate:Accelerator.prepare_optimizer", uses="_is_accelerate_prepared")
Target("transformers.trainer:Trainer._inner_training_loop", uses="free_memory")
Target("transformers.trainer:Trainer._clip_grad_norm", uses="clip_grad_norm_")


def hide_from_accelerate() -> None:
    """An Accelerator would shard the model itself, on GPUs only, and would expect transformers' TP."""
    was_visible = os.environ.get("ACCELERATE_USE_FSDP") == "true"
    os.environ.update(ACCELERATE_USE_FSDP="false", ACCELERATE_USE_PARALLELISM_CONFIG="false")
    if was_visible and is_initialized():  # a script has made one of its own, and all of them share one state
        _RESET_STATE.get()(reset_partial_state=True)
        PartialState()


def leave_precision_to_fsdp(accelerator: Accelerator) -> None:
    """The gathered weights are in 16 bits already, and a GradScaler would see only its own rank's overflow."""
    accelerator.native_amp, accelerator.scaler = False, None


def mark_prepared(model_or_optimizer: object) -> None:
    """`Accelerator.prepare` then returns it as it is."""
    vars(model_or_optimizer)["_is_accelerate_prepared"] = True
