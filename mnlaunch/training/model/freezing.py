"""`train.freeze`: patterns over the names that a model's parameters have without any adapter."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any

from peft.tuners.lora.layer import ParamWrapper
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


@contextmanager
def explaining_no_targets() -> Iterator[None]:
    """The block in which PEFT adds an adapter, for which `freeze` may have left no layer."""
    try:
        yield
    except ValueError as problem:
        if "exclude" not in str(problem):
            raise
        message = "freeze covers every layer that the adapter would be put on."
        raise Failure(
            Finding("contradiction", message, "freeze less, or name others in lora_target_modules.")
        ) from None


def freeze_adapter(model: nn.Module, patterns: Sequence[str], is_switched_off: bool) -> None:
    """Freezes what an adapter still has on frozen weights: on experts, in copied modules, or from an earlier run.

    Args:
        is_switched_off: Whether the method runs the model without its adapter too, as DPO does for its reference.
            PEFT then thaws all of the adapter each time, so such a job is refused.
    """
    frozen = frozen_parameters(model, patterns)
    for path, module in model.named_modules():
        base = getattr(module, "base_layer", None) or getattr(module, "original_module", None)
        if base is None:
            continue
        adapted = [module.get_param()] if isinstance(module, ParamWrapper) else list(base.parameters())
        own = set(module.parameters()) - set(base.parameters())
        if not frozen.issuperset(adapted) or not any(parameter.requires_grad for parameter in own):
            continue
        if is_switched_off:
            message = f"freeze covers {_PEFTS_PART.sub('', path)}, whose part of the adapter this method cannot freeze."
            fix = "take it out of freeze, or choose the adapter's layers with lora_target_modules, by their names."
            raise Failure(Finding("contradiction", message, fix))
        for parameter in own:
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise _nothing_left()
