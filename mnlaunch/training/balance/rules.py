"""Decides what balancing may do to a trainer's micro-batches without changing its result."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accelerate.utils import extract_model_from_parallel, is_peft_model
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from mnlaunch.artifacts import row_rules
from mnlaunch.compat.transformers.loop import BATCH_METHODS, STEP_METHODS, own_method, trl_bases
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.packing import APART, packed_rows_in
from mnlaunch.training.model.kernels import attention
from mnlaunch.training.model.tensor_parallel.plan import unwrapped
from mnlaunch.training.process import this_rank

if TYPE_CHECKING:
    from mnlaunch.training.trainers.mixin import ParallelTrainer

_ADAPTERS_BY_TOKEN = ("LORA", "IA3", "TRAINABLE_TOKENS")  # they see neither a token's place nor its neighbours


@dataclass(frozen=True)
class Freedom:
    """What stays exact for a trainer whose batches may be taken apart.

    Attributes:
        why_not_moved: Why a row must stay in its micro-batch. None if it may go to any micro-batch of its step.
        why_not_joined: Why rows must be padded. None if they may lie end to end.
        longest_to_move: A step with a longer sequence keeps its micro-batches. None if there is no such length.
    """

    why_not_moved: str | None
    why_not_joined: str | None
    longest_to_move: int | None

    @property
    def moves(self) -> bool:
        return self.why_not_moved is None

    @property
    def joins(self) -> bool:
        return self.why_not_joined is None


def why_left_alone(trainer: "ParallelTrainer") -> str | None:
    """Why a trainer's micro-batches must stay as its collator makes them. None if they need not."""
    args = trainer.args
    model = unwrapped(trainer.model)
    for name in (*STEP_METHODS, *BATCH_METHODS):
        if own_method(type(trainer), name) or name in vars(trainer):
            return f"the Trainer has its own {name}"
    if trainer.has_images:
        return "the rows have images"
    if trainer.method_spec is None and trl_bases(type(trainer)):
        return "this trainer's loss is not a sum over the rows"
    if trainer.compute_loss_func is not None or trainer.label_smoother is not None:
        return "the loss needs the logits of a padded batch"
    if not isinstance(model, PreTrainedModel) or not type(model).__module__.startswith("transformers."):
        return "the model has its own code"
    if model.config.is_encoder_decoder:
        return "the model is an encoder-decoder"
    if trainer.method_spec is None and not _has_plain_causal_loss(trainer, model):
        return "the loss is not a causal language model's plain one"
    if is_peft_model(trainer.model) and not all(map(_is_by_token, trainer.model.peft_config.values())):
        return "the adapter depends on a token's place in the batch"
    if args.neftune_noise_alpha:
        return "NEFTune's noise depends on the padded length"
    if args.torch_compile_backend not in (None, "no"):
        return "torch_compile would compile the model again for the new shapes"
    if row_rules.are_first(this_rank.input_options) and _has_dropout(model):
        return "the run began without balancing, which would draw other dropout masks"
    return None


def _has_plain_causal_loss(trainer: "ParallelTrainer", model: PreTrainedModel) -> bool:
    return (
        type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        and model.loss_function is ForCausalLMLoss
        and trainer.model_accepts_loss_kwargs
        and "logits_to_keep" in inspect.signature(model.forward).parameters
        and not getattr(model.config.get_text_config(), "output_router_logits", False)
    )


def _is_by_token(adapter: Any) -> bool:
    return adapter.peft_type in _ADAPTERS_BY_TOKEN and not getattr(adapter, "alora_invocation_tokens", None)


def _has_dropout(model: PreTrainedModel) -> bool:
    if getattr(model.config.get_text_config(), "attention_dropout", 0):
        return True
    return any(isinstance(module, nn.Dropout) and module.p > 0 for module in model.modules())


def freedom_of(trainer: "ParallelTrainer") -> Freedom:
    """For a trainer that `why_left_alone` has passed, once its models are prepared."""
    models = [trainer.model]
    if getattr(trainer, "ref_model", None) is not None:
        models.append(extract_model_from_parallel(trainer.ref_model))
    models = [unwrapped(model) for model in models]
    reasons = [reason for reason in map(_why_not_joined, models) if reason]
    limits = [limit for limit in map(_where_rope_changes, models) if limit]
    why_not_moved = "the loss depends on which rows share a micro-batch" if trainer.has_batch_loss else None
    return Freedom(why_not_moved, next(iter(reasons), None), min(limits, default=None))


def _why_not_joined(model: PreTrainedModel) -> str | None:
    if packed_rows_in(ModelConfig(model.config.to_dict())) != APART:
        return f"a {model.config.model_type} model is not known to keep joined rows apart"
    if not attention.follows_borders(model):
        return "this attention would compute the scores between all joined rows"
    return None


def _where_rope_changes(model: PreTrainedModel) -> int | None:
    """Some rotary embeddings change their frequencies for a whole batch once one of its rows is this long."""
    text = model.config.get_text_config()
    parameters = getattr(text, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    for rope in [parameters, *by_layer_type]:
        if rope.get("rope_type") == "longrope":
            return int(rope["original_max_position_embeddings"])
        if "dynamic" in str(rope.get("rope_type")):
            return int(text.max_position_embeddings)
    return None
