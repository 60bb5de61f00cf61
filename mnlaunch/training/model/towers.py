"""A multimodal model's other towers, such as its vision encoder, which text never reaches."""

from collections.abc import Iterable

from torch import nn
from transformers import PreTrainedModel

from mnlaunch.families.catalog import family_named
from mnlaunch.methods import METHODS


def tower_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    """The parameters that are not the language model's. A model of text alone has none."""
    decoder = model.get_decoder()
    config = model.config
    if config.is_encoder_decoder or config.get_text_config() is config:
        names = family_named(config.model_type).towers_in_decoder
        towers = [getattr(decoder, name) for name in names if hasattr(decoder, name)]
        return list(nn.ModuleList(towers).parameters())
    language_model = nn.ModuleList([decoder, model.get_input_embeddings(), model.get_output_embeddings()])
    used = set(language_model.parameters())
    return [parameter for parameter in model.parameters() if parameter not in used]


def freeze_on_text(model: nn.Module, collator: object) -> None:
    """Freezes the other towers if `collator` is one that gives only text.

    One process leaves a weight without a gradient alone. ZeRO would keep Adam's state for it, and decay it.
    """
    name = f"{type(collator).__module__}:{type(collator).__name__}"
    gives_only_text = any(name == method.text_collator for method in METHODS.values())
    if isinstance(model, PreTrainedModel) and gives_only_text:
        freeze(tower_parameters(model))


def freeze(parameters: Iterable[nn.Parameter]) -> None:
    """Freezes parameters of a tower. Those that belong to an adapter are still saved with it."""
    for parameter in parameters:
        vars(parameter)["frozen_tower"] = parameter.requires_grad or is_frozen_tower(parameter)
        parameter.requires_grad_(False)


def is_frozen_tower(parameter: nn.Parameter) -> bool:
    """Whether a parameter would be trained, had `freeze` not frozen it."""
    return getattr(parameter, "frozen_tower", False)


def has_frozen_towers(model: nn.Module) -> bool:
    """Whether `freeze` has frozen any of the model's parameters."""
    return any(is_frozen_tower(parameter) for parameter in model.parameters())


def save_with_adapter(layer: nn.Module) -> None:
    """Has a frozen layer's weights gathered with the adapter, for PEFT to save if it needs them."""
    for parameter in layer.parameters():
        vars(parameter)["saved_with_adapter"] = True


def is_in_adapter(parameter: nn.Parameter) -> bool:
    """Whether a PEFT model's parameter is saved with the adapter: it is trained, or part of an adapter on a tower."""
    return parameter.requires_grad or is_frozen_tower(parameter) or hasattr(parameter, "saved_with_adapter")
