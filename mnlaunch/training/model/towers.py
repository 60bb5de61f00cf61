"""A multimodal model's other towers, which text never reaches."""

from torch import nn
from transformers import PreTrainedModel
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

_TEXT_COLLATORS = (DataCollatorForLanguageModeling, DataCollatorForPreference)
_INSIDE_DECODER = ("embed_tokens_extend",)  # Phi-4-multimodal's


def tower_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    decoder, config = model.get_decoder(), model.config
    if config.is_encoder_decoder or config.get_text_config() is config:
        inside = [getattr(decoder, name) for name in _INSIDE_DECODER if hasattr(decoder, name)]
        return list(nn.ModuleList(inside).parameters())
    text_path = nn.ModuleList([decoder, model.get_input_embeddings(), model.get_output_embeddings()])
    used = set(text_path.parameters())
    return [parameter for parameter in model.parameters() if parameter not in used]


def freeze_on_text(model: nn.Module, collator: object) -> None:
    """One process leaves a weight without a gradient alone. ZeRO would keep Adam's state for it, and decay it."""
    if isinstance(model, PreTrainedModel) and type(collator) in _TEXT_COLLATORS:
        for parameter in tower_parameters(model):
            parameter.frozen_tower = parameter.requires_grad
            parameter.requires_grad_(False)


def has_frozen_towers(model: nn.Module) -> bool:
    return any(getattr(parameter, "frozen_tower", False) for parameter in model.parameters())


def is_in_adapter(parameter: nn.Parameter) -> bool:
    """Of a PEFT model's parameters: those that are trained, and the untrained ones of an adapter on a tower."""
    return parameter.requires_grad or getattr(parameter, "frozen_tower", False)
