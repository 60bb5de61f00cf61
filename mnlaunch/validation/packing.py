"""The refusal of packing for a model whose rows would see each other. The ranks give it too."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from mnlaunch.artifacts import row_rules
from mnlaunch.families.config import ModelConfig
from mnlaunch.families.packing import APART, MIXED, NEEDS_KERNELS, UNKNOWN, packed_rows_in
from mnlaunch.findings import Finding
from mnlaunch.job.mixture import accepted


def packing_option(options: Mapping[str, Any]) -> str | None:
    """The option by which several rows share a sequence and must be kept apart, if one is set."""
    if options.get("padding_free"):
        return "padding_free"
    if options.get("packing_strategy") == "wrapped":  # its rows are meant to run into each other
        return None
    return next((name for name in ("packing", "eval_packing") if options.get(name)), None)


def packing_refusal(options: Mapping[str, Any], config: ModelConfig, *, on_cpu: bool) -> Finding | None:
    """The refusal of a trainer's `options` for this model, or None.

    It is a warning if `dataset_accept` has its code, and for a run that an earlier release began.
    """
    option = packing_option(options)
    if option is None:
        return None
    verdict = packed_rows_in(config)
    if verdict == APART:
        return None
    # The test cannot run flash attention, which learns the rows' borders in a way of its own.
    if verdict == MIXED and not on_cpu and "flash" in str(options.get("attn_implementation")):
        verdict = UNKNOWN

    refusal = _refusal(verdict, option, config, on_cpu)
    is_accepted = refusal.code in accepted(options) or row_rules.are_first(options)
    return replace(refusal, severity="warning") if is_accepted else refusal


def _refusal(verdict: str, option: str, config: ModelConfig, on_cpu: bool) -> Finding:
    fix = f"remove {option}"
    if verdict == MIXED:
        message = f"A {config.name} model does not keep the rows of a sequence apart, as {option} needs."
        return Finding("packing-unsupported", message, f"{fix}.")
    if verdict == NEEDS_KERNELS:
        message = f"The recurrent or convolutional layers of a {config.name} model need GPU kernels for {option}."
        if on_cpu:
            return Finding("packing-unsupported", message, f"{fix}.")
        fix += "; or install them (causal-conv1d, and flash-linear-attention or mamba-ssm), and"
    else:
        message = f"It is not known whether this {config.name} model keeps the rows of a sequence apart under {option}."
        fix += "; or, if its loss is the same with and without that,"
    return Finding("packing-unchecked", message, f"{fix} add packing-unchecked to dataset_accept.")
