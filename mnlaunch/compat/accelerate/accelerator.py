"""What a Trainer needs of its Accelerator, and has no argument for: a subclass, and a fresh state."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from accelerate import Accelerator
from accelerate.state import AcceleratorState

from mnlaunch.compat.targets import Target

# These show that accelerate still calls the methods that the subclasses override.
Target("accelerate:Accelerator._prepare_one", uses="prepare_data_loader")
Target("accelerate:Accelerator.prepare", uses="_prepare_deepspeed")
Target("accelerate:Accelerator._prepare_deepspeed", uses="num_processes")
Target("accelerate:Accelerator.gather_for_metrics", uses="gather")
Target("accelerate.data_loader:DataLoaderShard.__init__", uses="_drop_last _non_blocking")
Target("accelerate:Accelerator.__init__", uses="_models _shared_state deepspeed_plugins")
Target("accelerate.state:AcceleratorState._reset_state", "")

Subclass = TypeVar("Subclass", bound=Accelerator)


def change_class(accelerator: Accelerator, subclass: type[Subclass]) -> Subclass:
    """Makes an existing Accelerator an instance of `subclass`, whose `__init__` is not run. Returns that object."""
    accelerator.__class__ = subclass
    return accelerator


def forget_deepspeed_plugin() -> None:
    """accelerate refuses a second Accelerator with a DeepSpeed plugin, as a second Trainer with the same arguments has.

    New TrainingArguments reset the state in the same way.
    """
    if AcceleratorState._shared_state.get("deepspeed_plugins") is not None:
        AcceleratorState._reset_state()


@contextmanager
def as_prepared(accelerator: Accelerator, model: object) -> Iterator[None]:
    """Inside, Trainer takes it that the accelerator has prepared its model."""
    accelerator._models.append(model)
    try:
        yield
    finally:
        accelerator._models.remove(model)
