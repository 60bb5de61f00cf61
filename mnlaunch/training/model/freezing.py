"""`train.freeze`: patterns over the names that a model's parameters have without any adapter."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mnlaunch.findings import Failure, Finding, listed

_PEFTS_PART = re.compile(r"^base_model\.model\.|\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")


def frozen_parameters(model: nn.Module, patterns: Sequence[str]) -> set[nn.Parameter]:
    """The parameters that the patterns freeze. Raises Failure for a pattern that matches nothing.

    A pattern is a glob over a parameter's name, or over the name of a module that holds it. One that starts with `!`
    takes back what earlier ones have frozen. Tied weights have several names, and any of them counts.
    """
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(_PEFTS_PART.sub("", name))
    frozen: set[nn.Parameter] = set()
    for pattern in patterns:
        matched = {parameter for parameter, own in names.items() if _matches(own, pattern.removeprefix("!"))}
        if not matched:
            raise _no_match(pattern, [own[0] for own in names.values()])
        frozen = frozen - matched if pattern.startswith("!") else frozen | matched
    return frozen


def _matches(names: Iterable[str], glob: str) -> bool:
    return any(fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*") for name in names)


def _no_match(pattern: str, names: list[str]) -> Failure:
    examples = listed(list(dict.fromkeys([names[0], names[len(names) // 2], names[-1]])))
    message = f"freeze has {pattern!r:.200}, which matches no parameter of the model."
    return Failure(Finding("invalid-value", message, f"give globs over names such as {examples}."))


def freeze(model: PreTrainedModel, patterns: Sequence[str], peft_config: Any = None) -> None:
    """Freezes a model that has just been loaded. With `peft_config`, its frozen layers get no adapter instead."""
    frozen = frozen_parameters(model, patterns)
    if frozen.issuperset(model.parameters()):
        raise _nothing_left()
    if peft_config is None:
        for parameter in frozen:
            parameter.requires_grad_(False)
        return
    linears = {path: module for path, module in model.named_modules() if isinstance(module, nn.Linear | Conv1D)}
    excluded = [path for path, linear in linears.items() if linear.weight in frozen]
    if all(linear.weight in frozen or linear is model.get_output_embeddings() for linear in linears.values()):
        raise _nothing_left()
    peft_config.exclude_modules = excluded


def _nothing_left() -> Failure:
    return Failure(Finding("contradiction", "freeze leaves no layer to train.", "freeze less."))


def check_adapter(model: nn.Module, patterns: Sequence[str]) -> None:
    """Refuses an adapter that would train a part of the model that the patterns freeze.

    PEFT thaws all of an adapter whenever it is switched on again, as for each of DPO's reference passes.
    """
    frozen = frozen_parameters(model, patterns)
    for path, module in model.named_modules():
        base = getattr(module, "base_layer", None) or getattr(module, "original_module", None)
        if base is None or not any(parameter.requires_grad for parameter in module.parameters()):
            continue
        if frozen.issuperset(base.parameters()):
            message = f"freeze covers {_PEFTS_PART.sub('', path)}, which the adapter trains."
            fix = "take it out of freeze, or out of lora_modules_to_save, lora_target_parameters or the saved adapter."
            raise Failure(Finding("contradiction", message, fix))
