"""What TRL's SFT and DPO trainers need alike on any layout: loading the model, their rows, and counting tokens."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoTokenizer, TrainingArguments
from trl import DPOConfig, SFTConfig

from mnlaunch.artifacts.manifest import manifest_of
from mnlaunch.compat.trl.seeding import load_as_trl_would
from mnlaunch.compat.trl.sft import CountsTokens, score_split_heads
from mnlaunch.data.splits import Rows
from mnlaunch.data.tokenizing import load_processor
from mnlaunch.data.training_data import TrainingData
from mnlaunch.training.engines import engine_of, mesh_of
from mnlaunch.training.loss import token_scores
from mnlaunch.training.model.loading import check_model, hub_options, load_mapped, read_config
from mnlaunch.training.model.tensor_parallel.splits import split_of
from mnlaunch.training.trainer import ParallelTrainer


def loading_options(args: SFTConfig | DPOConfig, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What TRL would give `from_pretrained`. `arguments` are the trainer's."""
    options = {"trust_remote_code": args.trust_remote_code, **(args.model_init_kwargs or {})}
    if arguments.get("quantization_config"):
        options["quantization_config"] = arguments["quantization_config"]
    return options


def maps_weights(args: TrainingArguments) -> bool:
    """Whether a model is loaded as memory-mapped files, from which each rank then copies its own shard."""
    engine = engine_of(args)
    return engine is not None and engine.places_weights


class TRLTrainer(CountsTokens, ParallelTrainer):
    """It comes after TRL's class among a trainer's bases, so that TRL has added any adapter when the model is split."""

    _data: TrainingData | None = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.mesh.tp.size > 1:
            score_split_heads(split_of, token_scores)
        elif self.engine and self.engine.name == "fsdp2" and self.args.device.type == "cpu":
            # Without Triton, TRL's kernel takes 40% longer. DPO keeps it: policy and reference must round alike.
            head = self.model.get_output_embeddings() if isinstance(self.args, SFTConfig) else None
            score_split_heads(lambda weight: head is not None and weight is head.weight, token_scores)

    def load(
        self, model: str | nn.Module, args: TrainingArguments | None, arguments: dict[str, Any], prepares_data: bool
    ) -> str | nn.Module:
        """Before TRL's `__init__`. Returns the model to give it, and completes its other `arguments`.

        With `prepares_data`, the rows are checked and tokenized before the weights load, and not by TRL.
        """
        if not isinstance(args, SFTConfig | DPOConfig):
            return model
        if not torch.accelerator.is_available():
            args.activation_offloading = False  # they are in host memory already, and TRL would crash
        if not isinstance(model, str):
            return model
        options = loading_options(args, arguments)
        skeleton = check_model(model, args, options, mesh_of(args))
        if prepares_data and (data := TrainingData.of(model, args, hub_options(options), arguments)):
            self._data, arguments["train_dataset"] = data, data.stand_in
        config = read_config(model, options)
        if "vision_config" in config.sub_configs and arguments.get("processing_class") is None:
            # TRL would ask for the image processor's files and libraries, for text too.
            arguments["processing_class"] = load_processor(model, config, hub_options(options))
        # DoRA's magnitudes are computed from the weights as they are loaded, so those cannot wait to be cast.
        if not maps_weights(args) or getattr(arguments.get("peft_config"), "use_dora", False):
            return model
        if "revision" in options and arguments.get("processing_class") is None:  # TRL would forget it
            arguments["processing_class"] = AutoTokenizer.from_pretrained(model, **hub_options(options))
        args.model_init_kwargs = None
        arguments.pop("quantization_config", None)
        return load_as_trl_would(partial(load_mapped, model, options, skeleton), args.seed)

    def prepared(self, rows: Rows) -> Rows | None:
        """None for rows that are left to TRL."""
        return self._data.prepared(rows) if self._data else None

    def manifest(self) -> dict[str, Any]:
        return {**super().manifest(), "num_tokens": self.tokens_seen}

    def load_checkpoint_state(self, checkpoint: Path) -> None:
        super().load_checkpoint_state(checkpoint)
        self.tokens_seen = (manifest_of(checkpoint) or {}).get("num_tokens", 0)
