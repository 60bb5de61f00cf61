"""Gives a Trainer a subclass of accelerate's Accelerator, for which Trainer has no argument."""

from typing import TypeVar

from accelerate import Accelerator

from mnlaunch.compat.targets import Target

# These show that accelerate still calls the methods that the subclasses override.
Target("accelerate:Accelerator._prepare_one", uses="prepare_data_loader")
Target("accelerate:Accelerator.gather_for_metrics", uses="gather")
Target("accelerate.data_loader:DataLoaderShard.__init__", uses="_drop_last _non_blocking")

Subclass = TypeVar("Subclass", bound=Accelerator)


def change_class(accelerator: Accelerator, subclass: type[Subclass]) -> Subclass:
    """Makes an existing Accelerator an instance of `subclass`, whose `__init__` is not run. Returns that object."""
    accelerator.__class__ = subclass
    return accelerator
