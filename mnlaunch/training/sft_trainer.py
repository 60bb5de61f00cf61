"""TRL's SFTTrainer on any layout, for decoders and for T5-style encoder-decoders."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import DataCollatorForSeq2Seq, TrainingArguments
from trl.trainer import utils

from mnlaunch.compat.trl.sft import HookedSFTTrainer
from mnlaunch.data.splits import Rows
from mnlaunch.data.training_data import check_trls_rows
from mnlaunch.training.loss import token_scores
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.trl_trainer import TRLTrainer


class SFTTrainer(HookedSFTTrainer, TRLTrainer):
    router_aux_loss_coef: float
    _fillers: Sequence[int] = ()  # the rows that fill up the running step, on all ranks

    def __init__(
        self,
        model: str | nn.Module,
        args: TrainingArguments | None = None,
        *more: Any,
        prepares_data: bool = False,
        **kwargs: Any,
    ) -> None:
        model = self.load(model, args, kwargs, prepares_data)
        with self._data.hiding_options() if self._data else nullcontext():
            super().__init__(model, args, *more, **kwargs)
        self.model_accepts_loss_kwargs = True  # TRL's loss counts tokens, whatever the model's own would do

    def hook_prepare_dataset(self, dataset: Rows, *arguments: Any) -> Rows:
        prepared = self.prepared(dataset)
        return self.prepare_with_trl(dataset, *arguments) if prepared is None else prepared

    def prepare_with_trl(self, dataset: Rows, *arguments: Any) -> Rows:
        processor, args, _packing, formatting_func, name = arguments
        prepared = super().hook_prepare_dataset(dataset, *arguments)
        check_trls_rows(dataset, prepared, processor, args, renders=formatting_func is None, evaluation=name != "train")
        return prepared

    def get_train_dataloader(self) -> DataLoader:
        loader = super().get_train_dataloader()
        self._batch_sampler = loader.batch_sampler
        return loader

    def get_batch_samples(self, *args: Any) -> Any:
        samples = super().get_batch_samples(*args)
        ends_epoch = self.accelerator.gradient_state.end_of_dataloader
        self._fillers = getattr(self._batch_sampler, "fillers", ()) if ends_epoch else ()
        # TRL is about to count their tokens.
        self.tokens_seen -= sum(len(self.train_dataset[row]["input_ids"]) for row in self._fillers)
        return samples

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """TRL averages the routers' auxiliary loss over all ranks' batches. Those that are fillers are left out."""
        coefficient, idle_ranks = self.router_aux_loss_coef, len(self._fillers)
        if self.aux_loss_enabled and idle_ranks:
            passes, dp = self.current_gradient_accumulation_steps, self.mesh.batch.size
            is_filler = self._micro_step == passes - 1 and self.mesh.batch.rank >= dp - idle_ranks
            self.router_aux_loss_coef *= 0 if is_filler else passes * dp / (passes * dp - idle_ranks)
        try:
            return super().training_step(*args, **kwargs)
        finally:
            self.router_aux_loss_coef = coefficient

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        # accelerate trims a last batch's gathered rows, which would drop whole ranks from TRL's gathered sums.
        self.accelerator.gather_for_metrics = self.accelerator.gather
        try:
            return super().compute_loss(*args, **kwargs)
        finally:
            del self.accelerator.gather_for_metrics


class Seq2SeqSFTTrainer(SFTTrainer):
    """The prompt goes to the encoder, and the completion is the decoder's target."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        model = unwrapped(self.model)
        self.data_collator = DataCollatorForSeq2Seq(self.processing_class, model)
        model.forward = partial(_scoring_forward, model, model.forward)

    def prepare_with_trl(self, dataset: Rows, *_: Any) -> Rows:
        return dataset  # TRL would make a decoder's tokens


def _scoring_forward(
    model: nn.Module, forward: Callable[..., Any], *args: Any, fused_lm_head: bool = False, **inputs: Any
) -> Any:
    """What TRL's fused forward gives for a decoder. The head scores the labels, instead of returning logits."""
    if not fused_lm_head:
        return forward(*args, **inputs)
    labels, head = inputs.pop("labels"), model.get_output_embeddings()
    mask = labels != -100

    def scores(hidden: torch.Tensor) -> torch.Tensor:
        columns = token_scores(hidden.flatten(0, 1), head.weight, head.bias, labels.flatten())
        return torch.stack([column.float().view_as(mask) * mask for column in columns])

    logits_forward, head.forward, head.scores_own_shard = head.forward, scores, True
    try:
        log_probs, entropy, _, _, is_top1 = forward(*args, **inputs).logits
    finally:
        head.forward, head.scores_own_shard = logits_forward, False
    return utils.FusedCausalLMOutput(log_probs=log_probs, entropy=entropy, is_top1=is_top1, label_mask=mask)
