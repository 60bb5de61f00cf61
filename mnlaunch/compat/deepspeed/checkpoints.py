"""What DeepSpeed's checkpoint files hold, and how its engine reads them."""

from collections.abc import Callable
from typing import Any

from deepspeed import DeepSpeedEngine
from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler, LossScaler
from deepspeed.runtime.zero.config import ZeroStageEnum
from deepspeed.utils.tensor_fragment import fragment_address

from mnlaunch.compat.targets import Target

# The classes in its files, besides tensors and containers. Making one of them has no side effect.
SAVED_CLASSES = (LossScaler, DynamicLossScaler, ZeroStageEnum, fragment_address)

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
Target(f"{_ENGINE}._load_checkpoint", uses="checkpoint_engine")
Target(f"{_ENGINE}._get_all_zero_checkpoint_state_dicts", uses="checkpoint_engine load")


def read_files_with(engine: DeepSpeedEngine, load: Callable[[str], Any]) -> None:
    """Makes `load_checkpoint` read each file with `load`, onto the CPU. Its own way unpickles anything."""
    engine.checkpoint_engine.load = lambda path, map_location=None: load(path)
