"""The check before a run: each library still has what mnlaunch patches and relies on."""

import importlib
import logging
import os
import pkgutil
import sys
from functools import cache

from mnlaunch.compat import trl, versions
from mnlaunch.compat.targets import DECLARED
from mnlaunch.findings import Failure

# Each module that declares targets, and the library that it needs. A script pays only for those that it imports.
MODULES = {
    "torch.autograd": "torch",
    "torch.collectives": "torch",
    "torch.compiler": "torch",
    "torch.modules": "torch",
    "cpu": "torch",
    "torch.data_workers": "torch",
    "torch.distributed": "torch",
    "torch.fake_group": "torch.testing._internal.distributed.fake_pg",  # only `plan --measure` imports it
    "torch.flight_recorder": "torch",
    "forking": "torch",
    "torch.torchrun": "torch",
    "torch.attention": "transformers",
    "transformers.experts": "transformers",
    "torch.fsdp": "transformers",
    "accelerate.fsdp": "transformers",
    "transformers.generation": "transformers",
    "transformers.hub_kernels": "transformers",
    "transformers.layers": "transformers",
    "transformers.masks": "transformers",
    "transformers.models": "transformers",
    "transformers.processors": "mnlaunch.data.model",  # only the built-in trainers load a processor
    "transformers.saving": "transformers",
    "transformers.trainer": "transformers",
    "transformers.world_size": "transformers",
    "accelerate.accelerator": "accelerate",
    "accelerate.operations": "accelerate",
    "deepspeed.checkpoints": "deepspeed",
    "interception": "mnlaunch.verify.script.harness",  # only `verify` wraps these
    "deepspeed.engine": "deepspeed",
    "deepspeed.reducing": "deepspeed",
    "deepspeed.stage3": "deepspeed",
    "deepspeed.waits": "deepspeed",
    "peft": "peft",
}
MODULES |= {f"trl.{module.name}": "trl" for module in pkgutil.iter_modules(trl.__path__)}  # a method may add its own


def check() -> None:
    """Raises a finding for each library that has changed, and warns once of releases that are not tested."""
    for module, library in MODULES.items():
        if library in sys.modules:
            importlib.import_module(f"mnlaunch.compat.{module}")
    problems: dict[str, list[str]] = {}
    for target in DECLARED:
        problem = target.problem() if target.library in sys.modules else None
        if problem:
            problems.setdefault(target.library, []).append(problem)
    if problems:
        raise Failure(*(versions.unsupported(library, " ".join(found)) for library, found in problems.items()))
    _warn_once()


@cache
def _warn_once() -> None:
    warning = versions.untested() if os.environ.get("RANK", "0") == "0" else None
    if warning:
        logging.getLogger("mnlaunch").warning(str(warning))
