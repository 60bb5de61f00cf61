"""Patches and private names of the trainers that sample their own completions: GRPO, RLOO and distillation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from mnlaunch.compat.targets import Target
from mnlaunch.compat.trl.modules import replacing

_GRPO = "trl.trainer.grpo_trainer:GRPOTrainer"
_RLOO = "trl.trainer.rloo_trainer:RLOOTrainer"
_DISTILLATION = "trl.trainer.distillation_trainer:DistillationTrainer"

for _trainer in (_GRPO, _RLOO, _DISTILLATION):
    Target(f"{_trainer}.__init__", uses="create_model_from_path prepare_deepspeed _metrics _total_train_tokens")
    Target(f"{_trainer}._get_train_sampler", "dataset", uses="RepeatSampler")
    Target(f"{_trainer}._prepare_inputs", "generation_batch", uses="shuffle_sequence_dict")
    Target(f"{_trainer}._generate_and_score_completions", uses="_generate")
    Target(f"{_trainer}._generate", "prompts")
for _trainer in (_GRPO, _RLOO):
    Target(f"{_trainer}.__init__", uses="ref_model _pending_metrics _pending_extra_logs")
    Target(f"{_trainer}._calculate_rewards", uses="reward_funcs")


@contextmanager
def ordering_rows(trainer_class: type, order: Callable[[int], list[int]]) -> Iterator[None]:
    """Inside, the trainer puts a generation's `n` rows in `order(n)`, where it would shuffle them."""

    def reordered(columns: dict[str, Any]) -> dict[str, Any]:
        rows = order(len(columns["completion_ids"]))
        return {name: _take(column, rows) for name, column in columns.items()}

    with replacing(trainer_class, "shuffle_sequence_dict", reordered):
        yield


def _take(column: Any, rows: list[int]) -> Any:
    if isinstance(column, list):
        return [column[row] for row in rows]
    if isinstance(column, torch.Tensor) and column.ndim:
        return column[rows]
    return column  # one value for all rows
