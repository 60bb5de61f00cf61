"""Puts a saved adapter on its base model, ready to be trained on."""

import re

from peft import LoraConfig, PeftModel, get_peft_model, load_peft_weights, set_peft_model_state_dict
from safetensors import SafetensorError
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mnlaunch.families.adapter import KEEP_ITS_OPTIONS, MERGE_FIRST, SavedAdapter
from mnlaunch.findings import Failure, Finding

_PEFTS_OWN = re.compile(r"\.(base_layer|lora_[AB]|modules_to_save|original_module)\b")


def with_saved_adapter(base: PreTrainedModel, adapter: SavedAdapter, *, keeps_dtype: bool) -> PeftModel:
    """The base model with the adapter, whose weights are trainable.

    Args:
        base: The model. It is changed in place.
        adapter: Where the adapter is.
        keeps_dtype: Whether the adapter has the base's dtype, as ZeRO-3 needs. Otherwise it is in fp32.
    """
    config = LoraConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = False
    try:
        model = get_peft_model(base, config, autocast_adapter_dtype=not keeps_dtype)
        if not keeps_dtype:  # copies of the base's modules would round the saved weights to its files' dtype
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.float()
        result = set_peft_model_state_dict(model, load_peft_weights(str(adapter.folder), device="cpu"))
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as problem:
        raise _unfit(adapter, " ".join(str(problem).split())) from None

    # PEFT would only warn, and train an adapter that is in part new.
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    unmatched = [*result.unexpected_keys, *trained.intersection(result.missing_keys)]
    if unmatched:
        raise _unfit(adapter, f"only one of the two has {min(unmatched)}")
    if adapter.wants_all_linear:
        _check_all_linear(base, adapter)
    return model


def _check_all_linear(adapted: PreTrainedModel, adapter: SavedAdapter) -> None:
    """Refuses an adapter that leaves out a linear layer, other than the head."""
    for name, module in adapted.named_modules():
        is_linear = isinstance(module, nn.Linear | Conv1D) and module is not adapted.get_output_embeddings()
        if is_linear and not _PEFTS_OWN.search(name):
            message = f"lora_target_modules is all-linear, and the adapter in {adapter.folder} leaves out {name}."
            raise Failure(Finding("contradiction", message, KEEP_ITS_OPTIONS))


def _unfit(adapter: SavedAdapter, reason: str) -> Failure:
    message = f"The adapter in {adapter.folder} cannot be loaded onto {adapter.base}: {reason.rstrip('.'):.300}."
    fix = f"check its files, and base_model_name_or_path in its config. If it has resized embeddings, {MERGE_FIRST}"
    return Failure(Finding("model-unsupported", message, fix))
