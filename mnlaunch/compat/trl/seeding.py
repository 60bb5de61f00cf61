"""TRL seeds, loads the model, and then draws the adapter's initial values. Loading some families draws numbers too."""

from collections.abc import Callable

import torch
from torch import nn
from transformers import set_seed

from mnlaunch.compat.targets import Target

_SEEDERS = [Target(f"trl.trainer.{method}_trainer:set_seed") for method in ("sft", "dpo")]


def load_as_trl_would(load: Callable[[], nn.Module], seed: int) -> nn.Module:
    """For a model that is loaded ahead of TRL's `__init__`, whose seeding then goes on from where loading left off."""
    set_seed(seed)
    model = load()
    after_loading = torch.get_rng_state()

    def resume_once(seed: int) -> None:
        for seeder in _SEEDERS:
            seeder.replace(set_seed)
        set_seed(seed)
        torch.set_rng_state(after_loading)

    for seeder in _SEEDERS:
        seeder.replace(resume_once)
    return model
