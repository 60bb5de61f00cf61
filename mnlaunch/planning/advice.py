"""A plan: the layouts, the one to take and why, or what it would take for one to fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mnlaunch.families.catalog import has_known_sizes, tested_family
from mnlaunch.families.towers import has_known_towers
from mnlaunch.findings import Finding, UsageError, ok
from mnlaunch.job.engines import ENGINE_NAMES
from mnlaunch.job.layout import Layout, arithmetic_findings
from mnlaunch.planning.hardware import GIB, Hardware
from mnlaunch.planning.search import MAX_NODES, Choice, Estimate, estimates, objections, smallest_cluster
from mnlaunch.planning.setup import TrainingSetup
from mnlaunch.validation.validate import LAYOUT_CODES, job_findings


@dataclass(frozen=True)
class Plan:
    setup: TrainingSetup
    hardware: Hardware
    layouts: list[Estimate]
    reasons: list[str]
    larger: Estimate | None  # on more nodes, where nothing fits or only offload does
    findings: list[Finding]

    @property
    def recommended(self) -> Estimate | None:
        return self.layouts[0] if self.layouts and self.layouts[0].fits else None

    @cached_property
    def current(self) -> Estimate | None:
        own = Choice.of(self.setup)
        return next((one for one in self.layouts if one.choice == own), None)

    def to_dict(self) -> dict[str, Any]:
        best, hardware = self.recommended, self.hardware

        def row(one: Estimate) -> dict[str, Any]:
            relative = round(one.seconds.total / best.seconds.total, 3) if best else None
            return {**one.to_dict(), "relative_step_time": relative}

        return {
            "format": 1,
            "parameters": self.setup.model.parameters,
            "active_parameters": self.setup.model.active_parameters,
            "tower_parameters": self.setup.model.tower_parameters,
            "device_bytes": round(hardware.device_bytes),
            "network_bytes_per_s": round(hardware.network),
            "recommended": best and row(best),
            "reasons": self.reasons,
            "current": self.current and row(self.current),
            "nodes_needed": self.larger.layout.nodes if self.larger and not best else None,
            "layouts": [row(one) for one in self.layouts],
        }


def make_plan(setup: TrainingSetup, hardware: Hardware) -> Plan:
    findings = _caveats(setup) + _validated(setup)
    layouts = estimates(setup, hardware)
    if not layouts:  # the job's own tp is refused, and its global batch is too small for the DP groups of any other
        nodes, procs, world = setup.layout.nodes, setup.layout.procs_per_node, setup.layout.world_size
        if setup.job.batch.global_:
            message = f"No valid layout of {world} ranks has a global batch of {setup.job.batch.global_}."
            findings.append(
                setup.job.finding("batch-indivisible", "batch.global", message, f"use a multiple of {world}.")
            )
            return Plan(setup, hardware, [], [], None, findings)
        setup = replace(setup, layout=Layout(nodes, procs, micro_batch=setup.job.batch.micro))
        layouts = estimates(setup, hardware)
    best = layouts[0] if layouts[0].fits else None
    larger = None
    if not best or best.choice.offload != "none":
        larger = smallest_cluster(setup, hardware, ("none",))
    if best:
        return Plan(setup, hardware, layouts, _reasons(best, layouts, hardware, larger), larger, findings)
    offloading = smallest_cluster(setup, hardware, ("optimizer", "all")) if setup.cuda else None
    options = [larger] if larger else []
    if offloading and (not larger or offloading.layout.nodes < larger.layout.nodes):
        options.insert(0, offloading)
    findings.append(_nothing_fits(setup, hardware, layouts, options))
    return Plan(setup, hardware, layouts, [], options[0] if options else None, findings)


def size(count: float) -> str:
    """Bytes on a wire or a disk, which are counted in powers of ten."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor * 0.9995:
            return f"{count / factor:.3g} {unit}"
    return f"{count:.0f} B"


def _reasons(best: Estimate, layouts: list[Estimate], hardware: Hardware, larger: Estimate | None) -> list[str]:
    fitting = [one for one in layouts if one.fits]
    same_engine = [one for one in fitting if one.choice.engine == best.choice.engine]
    quickest = min(one.seconds.total for one in same_engine)
    place = "is the fastest" if best.seconds.total == quickest else "leaves more room than the few slightly faster ones"
    reasons = [
        f"It needs {best.memory.total / GIB:.1f} of {hardware.device_bytes / GIB:.1f} GiB. "
        f"Of the {len(same_engine)} {ENGINE_NAMES[best.choice.engine]} layouts that fit, it {place}."
    ]
    if best.layout.nodes > 1:
        reasons.append(
            f"A node sends {size(best.network_bytes)} a step. At {hardware.network * 8 / 1e9:.3g} Gbit/s, "
            f"about {best.seconds.waiting / best.seconds.total:.0%} of a step is spent waiting for communication."
        )
    faster = min(layouts, key=lambda one: one.seconds.total)
    if not faster.fits and faster.seconds.total < 0.98 * best.seconds.total:
        reasons.append(f"The fastest of all ({faster.choice}) would need {_need(faster, hardware)}.")
    rivals = {
        "another tp": next((one for one in same_engine if one.choice.tp != best.choice.tp), None),
        "the other engine": next((one for one in fitting if one.choice.engine != best.choice.engine), None),
    }
    for difference, rival in rivals.items():
        if rival is None:
            continue
        sends = f", and sends {size(rival.network_bytes)}" if best.layout.nodes > 1 else ""
        slower = rival.seconds.total / best.seconds.total
        reasons.append(f"The best with {difference} ({rival.choice}) takes {slower:.2f} times as long{sends}.")
    if best.choice.offload != "none":
        without = f" On {larger.layout.nodes} nodes it would fit without." if larger else ""
        reasons.append(f"Offload needs {best.host_bytes / GIB:.0f} GiB of host memory on a node.{without}")
    return reasons


def _need(one: Estimate, hardware: Hardware) -> str:
    if one.memory.total > hardware.usable_bytes:
        return f"{one.memory.total / GIB:.1f} GiB a device"
    return f"{one.host_bytes / GIB:.1f} GiB of host memory"


def _nothing_fits(
    setup: TrainingSetup, hardware: Hardware, layouts: list[Estimate], options: list[Estimate]
) -> Finding:
    layout = setup.layout
    message = (
        f"No layout fits {layout.nodes} x {layout.procs_per_node} devices of {hardware.device_bytes / GIB:.1f} GiB."
    )
    on_host = [one for one in layouts if one.memory.total <= hardware.usable_bytes]
    nearest = min(on_host, key=lambda one: one.host_bytes, default=layouts[0])
    message += f" The nearest ({nearest.choice}) needs {_need(nearest, hardware)}."
    ways = []
    for one in options:
        batch = one.layout.global_batch
        grown = f", batch.global {batch}" if batch != layout.global_batch else ""
        ways.append(f"{one.layout.nodes} nodes ({one.choice}{grown})")
    smaller = "lower train.max_length" + ("" if setup.lora else ", or train a LoRA adapter (train.use_peft)")
    fix = f"use {', or '.join(ways)}." if ways else f"{smaller}: it would not fit on {MAX_NODES} nodes either."
    return setup.job.finding("does-not-fit", "cluster.nodes", message, fix)


def _caveats(setup: TrainingSetup) -> list[Finding]:
    job, model = setup.job, setup.model
    config, doubts = model.config, []
    if not has_known_sizes(config):
        doubts.append(f"The {config.name!r} family is estimated as if its language model had Llama's layers.")
    if not tested_family(config.model_type, config.text_type) and not objections(setup, tp=2):
        doubts.append("It is split by its transformers TP plan: run `mnlaunch verify` before you queue TP.")
    if model.towers:
        doubts.append("The data is taken to be text, on which the other towers are frozen. Images need more memory.")
    if not has_known_towers(config):
        doubts.append("Its other towers are counted as plain transformers, without their projectors.")
    if model.experts > 1:
        doubts.append("Tokens are taken to spread evenly over the experts. A busy rank needs more memory and time.")
    if setup.quantized and not setup.quantized_element:
        doubts.append("Quantized weights are counted at the job's precision, so they take less than is shown.")
    elif setup.quantized:
        doubts.append("Each DP replica is taken to hold the quantized weights. At tp 1, ZeRO-3 can shard some formats.")
    if job.script:
        doubts.append("Your script is taken to train as the built-in SFT does, but to hold all its logits at once.")
    if job.train.get("attn_implementation") == "eager":
        doubts.append("Eager attention keeps its scores too, which are not counted. sdpa does not keep them.")
    return [Finding("estimate-rough", doubt, severity="info") for doubt in doubts]


def _validated(setup: TrainingSetup) -> list[Finding]:
    """Raises what no layout would fix. What is wrong with the job's own layout is a warning."""
    job, layout = setup.job, setup.layout
    arithmetic = arithmetic_findings(job, layout.nodes, layout.procs_per_node)
    findings = [finding for finding in arithmetic if finding.severity == "error"]
    findings += job_findings(job, slurm=True, config=setup.model.config)
    if not ok(final := [finding for finding in findings if finding.code not in LAYOUT_CODES]):
        raise UsageError(*final)
    findings = [replace(finding, severity="warning") for finding in dict.fromkeys(findings)]
    if layout.world_size > 1 and not any(finding.code.startswith(("tp-un", "script-")) for finding in findings):
        for finding in objections(setup, tp=2)[:1]:
            findings.append(replace(finding, message=f"No layout has TP. {finding.message}", fix="", severity="info"))
    return findings
