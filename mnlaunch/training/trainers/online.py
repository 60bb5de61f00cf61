"""TRL's trainers that sample their own completions, on any layout: GRPO, RLOO and distillation."""

import math
from functools import partial
from itertools import count
from typing import Any

import torch
import torch.distributed as dist
import trl
from torch import Tensor, nn
from torch.utils.data import DataLoader, Sampler
from transformers.trainer_utils import EvalLoopOutput, has_length
from trl.trainer.utils import RepeatSampler

from mnlaunch.training import script_checks
from mnlaunch.training.mesh import Axis
from mnlaunch.training.trainers.alone import EvaluatesAlone
from mnlaunch.training.trainers.by_row import SamplesByRow
from mnlaunch.training.trainers.mapped_loading import LoadsMapped
from mnlaunch.training.trainers.mixin import ParallelTrainer
from mnlaunch.training.trainers.reference import WithReference


class _Online(SamplesByRow, LoadsMapped, EvaluatesAlone):
    """Training is TRL's own data-parallel training, over the workers. A step's batch is never short."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Each worker evaluates on its own, so its batch must hold all completions of a prompt.
        groups = math.ceil(self.args.per_device_eval_batch_size / self._completions_per_prompt)
        self.args.per_device_eval_batch_size = groups * self._completions_per_prompt
        if self.mesh.tp.size > 1:
            self._refuse_side_effects()

    @property
    def _completions_per_prompt(self) -> int:
        return getattr(self, "num_generations_eval", 1)

    def _refuse_side_effects(self) -> None:
        for name in ("tools", "environment_factories", "rollout_func"):
            if getattr(self, name, None):
                message = "Tools, environments and rollout_func would run once on each rank of a TP group."
                raise script_checks.refusal(message, "set parallel.tp to 1.")

    def count_tokens(self) -> int:
        return self.state.num_input_tokens_seen

    def sampling_axes(self) -> tuple[Axis, Axis]:
        return self.mesh.batch, self.mesh.tp

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Sampler:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if isinstance(sampler, RepeatSampler) and sampler.shuffle and sampler.seed is not None:
            sampler.set_epoch = partial(_go_to_epoch, sampler)
        return sampler

    def loader_for_the_loop(self, loader: DataLoader) -> DataLoader:
        return loader

    def evaluation_loop(self, dataloader: DataLoader, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        self._evaluated_prompts = len(dataloader.dataset) if has_length(dataloader.dataset) else None  # type: ignore[arg-type]
        self._batch_numbers = count(self.mesh.batch.rank, self.mesh.batch.size)  # as one process would count them
        return super().evaluation_loop(dataloader, *args, **kwargs)

    def prediction_step(self, model: nn.Module, inputs: list[Any], *args: Any, **kwargs: Any) -> Any:
        if self.real_rows.is_padding:  # it is one row
            inputs = [dict(inputs[0]) for _ in range(self._completions_per_prompt)]
        elif self.real_rows.is_evaluating:
            self._weigh_as_one_process(next(self._batch_numbers))
        return super().prediction_step(model, inputs, *args, **kwargs)

    def _weigh_as_one_process(self, batch_number: int) -> None:
        """accelerate weighs the last batch's loss by the prompts that are left over, though it holds completions."""
        prompts = self._evaluated_prompts
        size = self.args.eval_batch_size
        if prompts is None or self.args.dataloader_drop_last:
            return
        is_last = (batch_number + 1) * size >= prompts * self._completions_per_prompt
        if is_last:
            self.real_rows.current = prompts % size or size


def _go_to_epoch(sampler: RepeatSampler, epoch: int) -> None:
    """TRL's sampler draws each epoch's order after the last, so a resumed run would repeat the first epoch's."""
    sampler.generator.manual_seed(sampler.seed)
    for _ in range(epoch):
        torch.randperm(sampler.num_samples, generator=sampler.generator)


class _Rewarded(_Online, WithReference):
    """An online trainer with reward functions, and with a reference unless `beta` is 0."""

    reward_funcs: list[Any]
    _pending_metrics: dict[str, list[float]]
    _pending_extra_logs: dict[str, list[Any]]

    def _calculate_rewards(self, *args: Any, **kwargs: Any) -> Tensor:
        """Under TP, a group's first rank calls the functions. They may be costly, or give another answer each time."""
        tp = self.mesh.tp
        if tp.size == 1:
            return super()._calculate_rewards(*args, **kwargs)
        functions = self.reward_funcs
        if tp.rank > 0:  # it still takes part in a reward model's forward pass
            self.reward_funcs = [each if isinstance(each, nn.Module) else _no_rewards for each in functions]
        try:
            rewards = super()._calculate_rewards(*args, **kwargs)
        finally:
            self.reward_funcs = functions

        dist.broadcast(rewards, group=tp.group, group_src=0)
        logged: list[Any] = [self._pending_metrics, self._pending_extra_logs]  # by the functions
        dist.broadcast_object_list(logged, group=tp.group, group_src=0)
        self._pending_metrics, self._pending_extra_logs = logged
        return rewards


def _no_rewards(prompts: list[Any], **_: Any) -> list[float]:
    return [0.0] * len(prompts)


class GRPOTrainer(_Rewarded, trl.GRPOTrainer, ParallelTrainer):
    """Takes the arguments of TRL's class."""

    @property
    def adds_to_checkpoints(self) -> bool:
        return self.args.use_adaptive_entropy or super().adds_to_checkpoints


class RLOOTrainer(_Rewarded, trl.RLOOTrainer, ParallelTrainer):
    """Takes the arguments of TRL's class."""


class DistillationTrainer(_Online, trl.DistillationTrainer, ParallelTrainer):
    """Takes the arguments of TRL's class."""

    splits_head = False  # its kernel multiplies by both heads' weights itself
