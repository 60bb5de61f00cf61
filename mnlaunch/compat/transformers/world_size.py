"""`TrainingArguments.world_size`, from which TRL's configs and scripts compute a step's batch."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from mnlaunch.compat.targets import Target

_ARGUMENTS = "transformers.training_args:TrainingArguments"
_WORLD_SIZE = Target(f"{_ARGUMENTS}.world_size")
# These two, and Trainer's files of RNG state, are about processes and not about batches.
_MAIN_PROCESS_FIRST = Target(f"{_ARGUMENTS}.main_process_first", uses="world_size")
_FILL_CONFIG = Target(
    "transformers.integrations.deepspeed:HfTrainerDeepSpeedConfig.trainer_config_process", uses="world_size"
)


def divide(ranks_per_worker: Callable[[], int], counting_ranks: Callable[[], AbstractContextManager[None]]) -> None:
    """From now on, `world_size` is the number of ranks divided by `ranks_per_worker()`.

    Args:
        counting_ranks: Makes a block in which `ranks_per_worker()` is 1, for the code that means the ranks.
    """
    if _WORLD_SIZE.replaced:
        return
    ranks = _WORLD_SIZE.get().fget
    fill_config = _FILL_CONFIG.get()
    main_process_first = _MAIN_PROCESS_FIRST.get()

    def world_size(args: Any) -> int:
        return max(ranks(args) // ranks_per_worker(), 1)  # arguments with `use_cpu` may see one rank

    def fill_config_for_ranks(*args: Any, **kwargs: Any) -> None:
        with counting_ranks():
            fill_config(*args, **kwargs)

    @contextmanager
    def main_rank_first(*args: Any, **kwargs: Any) -> Iterator[None]:
        with counting_ranks(), main_process_first(*args, **kwargs):
            yield

    _WORLD_SIZE.replace(property(world_size))
    _FILL_CONFIG.replace(fill_config_for_ranks)
    _MAIN_PROCESS_FIRST.replace(main_rank_first)
