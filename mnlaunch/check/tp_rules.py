"""Rules for DeepSpeed's tensor parallelism, and the findings that FSDP's rules share with them."""

import re
from collections.abc import Iterator

from mnlaunch.check.setups import TP, LaunchSetup
from mnlaunch.check.sources import Setting
from mnlaunch.findings import Finding, Severity
from mnlaunch.job.layout import nearest_divisors


def tp_indivisible(at: Setting, key: str, tp: int, world: int) -> Finding:
    """The finding for a TP size that does not divide the world size. `key` is the engine's name for that size."""
    message = f"{key} ({tp}) does not divide the {world} processes."
    return at.finding("tp-indivisible", message, f"use {nearest_divisors(world, tp)}.")


def tp_spans_nodes(at: Setting, tp: int, per_node: int) -> Finding:
    """The warning for a TP group that does not fit inside one node."""
    message = f"A TP group of {tp} spans nodes of {per_node} ranks: every layer will wait for the network."
    return at.finding("tp-spans-nodes", message, f"use {nearest_divisors(per_node, tp)}.", "warning")


def stock_tp_finding(at: Setting, message: str, severity: Severity) -> Finding:
    """The finding for TP with a trainer that is not mnlaunch's. It is "info" for a config that mnlaunch generated."""
    fix = "train with `mnlaunch run`, sft/sft.py or `-m mnlaunch.training.rank --script=YOURS`, which handle this."
    if severity == "info":
        fix = f"nothing, if you {fix}"
    return at.finding("tp-stock-trainer", message, fix, severity)


def autotp_size_findings(setup: LaunchSetup) -> Iterator[Finding]:
    """DeepSpeed's TP size against the processes in all, and on each node."""
    world = setup.world
    if not world:
        return
    if world % setup.tp:
        yield tp_indivisible(setup.ds[TP], "autotp_size", setup.tp, world)
    elif setup.per_node and setup.per_node % setup.tp:
        yield tp_spans_nodes(setup.ds[TP], setup.tp, setup.per_node)


def autotp_trainer_findings(setup: LaunchSetup) -> Iterator[Finding]:
    """What goes wrong when a stock trainer meets DeepSpeed's TP."""
    if setup.tp == 1 or setup.runs_mnlaunch:
        return
    effects = []
    if setup.stage == 3:
        effects.append("With TP and ZeRO-3, stock transformers cannot load the model (NotImplementedError).")
    if _shards_output_head(setup):
        effects.append(
            "TP splits the output head by vocabulary, and stock TRL computes its loss from one rank's part: "
            "it exits 0 with a wrongly trained model."
        )
    if effects:
        yield stock_tp_finding(setup.ds[TP], " ".join(effects), _stock_trainer_severity(setup))


def _stock_trainer_severity(setup: LaunchSetup) -> Severity:
    is_trl_script = "trl/scripts/" in setup.entry or setup.entry.startswith("trl.")
    if is_trl_script or re.search(r"\bSFTTrainer\b", setup.entry_text or ""):
        return "error"
    is_generated = setup.deepspeed and "mnlaunch" in str(setup.deepspeed.data.get("_comment"))
    if is_generated and not setup.launch:
        return "info"
    return "warning"


def _shards_output_head(setup: LaunchSetup) -> bool:
    """Whether TP splits the head. A partition_config replaces the model's own plan, so it must name the head."""
    specs = setup.ds["tensor_parallel.partition_config.layer_specs"].value
    if not isinstance(specs, list) or setup.ds["tensor_parallel.vocab_parallel_lm_head"].switch:
        return True
    for spec in specs:
        is_sharded = isinstance(spec, dict) and spec.get("partition_type") != "skip"
        if is_sharded and re.search("lm_head|embed_out", str(spec.get("patterns"))):
            return True
    return False
