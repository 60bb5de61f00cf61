"""Applies `validation.option_rules` in a rank, to what no job shows: the flags of a plain launch, a script's code."""

import dataclasses
import enum
import logging
from collections.abc import Iterable
from typing import Any

from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.methods import METHODS
from mnlaunch.training import script_checks
from mnlaunch.training.process import this_rank
from mnlaunch.validation import option_rules

_LIBRARIES = ("transformers.", "trl.")


def check_flags(method: str, given: option_rules.Options) -> None:
    """Refuses the built-in trainer's flags that do nothing without another."""
    plain = {name: _plain(value) for name, value in given.items()}
    found = option_rules.unmet(option_rules.built_in_needs(method), plain)
    errors = [finding for _, finding in found if finding.severity == "error"]
    if errors:
        raise UsageError(*errors)


def check_arguments(args: Any) -> None:
    """Refuses the TrainingArguments with which the ranks would not give the result of one process."""
    options = _changed_options(args)
    _stop(finding for _, finding in option_rules.refused(options))
    if not this_rank.script:
        return
    class_names = {base.__name__ for base in type(args).__mro__}
    for method in METHODS.values():
        if method.config_class.rpartition(":")[2] in class_names:
            needs = option_rules.METHOD_NEEDS.get(method.name, ())
            _stop(finding for _, finding in option_rules.unmet(needs, options))
    # A script may put these to a use of its own, as in a schedule that it makes itself.
    for _, finding in option_rules.unmet(option_rules.TRAINER_NEEDS, options):
        if args.process_index == 0:
            logging.getLogger("mnlaunch").warning(str(dataclasses.replace(finding, severity="warning")))


def check_peft_options(_utils: object) -> None:
    """From now on, TRL's `get_peft_config` refuses a ModelConfig whose LoRA options it would ignore."""
    from mnlaunch.compat.trl.peft_options import before_get_peft_config

    before_get_peft_config(_check_model_config)


def _check_model_config(model_args: Any) -> None:
    found = option_rules.unmet(option_rules.MODEL_NEEDS, _changed_options(model_args))
    _stop(finding for _, finding in found)


def _stop(findings: Iterable[Finding]) -> None:
    """Raises the findings, if there are any, at the script's line that is running."""
    place = script_checks.refusal("", "").findings[0]
    placed = [dataclasses.replace(finding, file=place.file, line=place.line) for finding in findings]
    if placed:
        raise Failure(*placed)


def _changed_options(config: Any) -> dict[str, Any]:
    """The library's fields that differ from their defaults. Those that a script's subclass adds are its own affair."""
    for base in type(config).__mro__:
        if base.__module__.startswith(_LIBRARIES) and dataclasses.is_dataclass(base):
            changed = {}
            for field in dataclasses.fields(base):
                value = _plain(getattr(config, field.name, field.default))
                if value != field.default:
                    changed[field.name] = value
            return changed
    return {}


def _plain(value: Any) -> Any:
    """A value as a job would state it."""
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return vars(value)
    return value
