"""A plan: the layouts, the one to take and why, or what it would take for one to fit."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from mnlaunch.families.catalog import has_known_sizes, has_known_towers, tested_family
from mnlaunch.findings import Finding, UsageError, ok
from mnlaunch.job.engines import ENGINE_NAMES
from mnlaunch.job.layout import Layout, arithmetic_findings
from mnlaunch.planning import remedies
from mnlaunch.planning.choice import Choice, with_micro
from mnlaunch.planning.duration import duration_of
from mnlaunch.planning.hardware import GIB, USABLE, Hardware
from mnlaunch.planning.search import Estimate, estimates, is_plain, objections
from mnlaunch.planning.setup import TrainingSetup
from mnlaunch.validation.trl_trainers import depends_on_micro_batch, doubt_of_plan
from mnlaunch.validation.validate import LAYOUT_CODES, job_findings

_CLEARLY_FASTER = 0.95
_WITHIN_REACH = 2  # times the device's memory: a faster layout that needs more is not worth a mention


@dataclass(frozen=True)
class Plan:
    """What `mnlaunch plan` has found for a job.

    Attributes:
        setup: The job on its cluster.
        hardware: What the machines are taken to be.
        layouts: Every valid layout. Those that fit come first, the best of them first.
        reasons: Sentences on why the first one is recommended.
        larger: Where nothing fits, a layout that does with more nodes or another global batch.
        findings: Caveats, the job's own problems, and an error if nothing fits.
    """

    setup: TrainingSetup
    hardware: Hardware
    layouts: list[Estimate]
    reasons: list[str]
    larger: Estimate | None
    findings: list[Finding]

    @property
    def recommended(self) -> Estimate | None:
        """The best layout, or None if none fits."""
        if self.layouts and self.layouts[0].fits:
            return self.layouts[0]
        return None

    @cached_property
    def current(self) -> Estimate | None:
        """The job's own layout, or None if it is not valid."""
        own = Choice.of(self.setup)
        return next((estimate for estimate in self.layouts if estimate.choice == own), None)

    def to_dict(self) -> dict[str, Any]:
        """The plan as `--json` prints it."""
        return {
            "format": 1,
            "parameters": self.setup.model.parameters,
            "active_parameters": self.setup.model.active_parameters,
            "tower_parameters": self.setup.model.tower_parameters,
            "device_bytes": round(self.hardware.device_bytes),
            "network_bytes_per_s": round(self.hardware.network),
            "gpu": self.hardware.gpu or None,
            "mean_length": round(self.setup.lengths.mean),
            "longest_length": self.setup.length,
            "recommended": self._row(self.recommended),
            "reasons": self.reasons,
            "current": self._row(self.current),
            "duration": self._duration(),
            "nodes_needed": self.larger.layout.nodes if self.larger else None,
            "layouts": [self._row(estimate) for estimate in self.layouts],
        }

    def _duration(self) -> dict[str, Any] | None:
        if self.recommended is None:
            return None
        duration = duration_of(self.setup, self.recommended)
        return {
            "steps": duration.steps,
            "whole_run": duration.is_whole_run,
            "step_seconds": duration.step_seconds,
            "hours": duration.hours,
            "gpu_hours": duration.device_hours if self.hardware.cuda else None,
        }

    def _row(self, estimate: Estimate | None) -> dict[str, Any] | None:
        if estimate is None:
            return None
        relative = None
        if self.recommended:
            relative = round(estimate.seconds.total / self.recommended.seconds.total, 3)
        return {**estimate.to_dict(), "relative_step_time": relative}


def make_plan(setup: TrainingSetup, hardware: Hardware) -> Plan:
    """Ranks the job's layouts on its cluster. Raises UsageError for a job that no layout would make valid."""
    job = setup.job
    findings = _caveats(setup) + _validated(setup)
    layouts = estimates(setup, hardware)
    if not layouts:  # the job's own tp is refused, and its global batch is too small for the DP groups of any other
        world = setup.layout.world_size
        if job.batch.global_:
            message = f"No valid layout of {world} ranks has a global batch of {job.batch.global_}."
            rows = world * job.batch.micro if depends_on_micro_batch(job) else world
            findings.append(job.finding("batch-indivisible", "batch.global", message, f"use a multiple of {rows}."))
            return Plan(setup, hardware, layouts=[], reasons=[], larger=None, findings=findings)
        without_tp = Layout(setup.layout.nodes, setup.layout.procs_per_node, micro_batch=job.batch.micro)
        setup = replace(setup, layout=without_tp)
        layouts = estimates(setup, hardware)

    best = layouts[0]
    if best.fits:
        reasons = _reasons(best, layouts, hardware) + _on_offload(setup, best, layouts, hardware)
        reasons += _other_way_to_batch(setup, best, hardware)
        return Plan(setup, hardware, layouts, reasons, larger=None, findings=findings)

    clusters = remedies.larger_clusters(setup, hardware)
    findings.append(_nothing_fits(setup, hardware, layouts, clusters))
    return Plan(setup, hardware, layouts, reasons=[], larger=next(iter(clusters), None), findings=findings)


def size(count: float) -> str:
    """An amount of bytes on a wire or a disk as text. These are counted in powers of ten."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= factor * 0.9995:  # what would be rounded to 1000 of the next smaller unit
            return f"{count / factor:.3g} {unit}"
    return f"{count:.0f} B"


def _reasons(best: Estimate, layouts: list[Estimate], hardware: Hardware) -> list[str]:
    """Why `best` is recommended, and how it compares with its nearest rivals."""
    is_multi_node = best.layout.nodes > 1
    fitting = [estimate for estimate in layouts if estimate.fits]
    same_engine = [estimate for estimate in fitting if estimate.choice.engine == best.choice.engine]
    merit = "is the fastest"
    if any(estimate.seconds.total < best.seconds.total for estimate in same_engine):
        merit = "leaves more room than the few slightly faster ones"
        if min(same_engine, key=lambda estimate: estimate.seconds.total).choice.offload != best.choice.offload:
            merit = "is nearly the fastest, and needs less offload"
    reasons = [f"Of the {len(same_engine)} {ENGINE_NAMES[best.choice.engine]} layouts that fit, it {merit}."]
    if is_multi_node:
        reasons.append(
            f"A node sends {size(best.network_bytes)} a step. At {hardware.network * 8 / 1e9:.3g} Gbit/s, "
            f"about {best.seconds.waiting / best.seconds.total:.0%} of a step is spent waiting for communication."
        )
    near = [estimate for estimate in layouts if estimate.memory.total <= _WITHIN_REACH * hardware.device_bytes]
    fastest = min(near, key=lambda estimate: estimate.seconds.total)
    if not fastest.fits and fastest.seconds.total < 0.98 * best.seconds.total:
        reasons.append(f"A faster one ({fastest.choice}) would need {_need(fastest, hardware)}.")

    rivals = {
        "another tp": [estimate for estimate in same_engine if estimate.choice.tp != best.choice.tp],
        "the other engine": [estimate for estimate in fitting if estimate.choice.engine != best.choice.engine],
    }
    for difference, candidates in rivals.items():
        if not candidates:
            continue
        rival = candidates[0]
        sends = f", and sends {size(rival.network_bytes)}" if is_multi_node else ""
        slower = rival.seconds.total / best.seconds.total
        reasons.append(f"The best with {difference} ({rival.choice}) takes {slower:.2f} times as long{sends}.")
    return reasons


def _on_offload(setup: TrainingSetup, best: Estimate, layouts: list[Estimate], hardware: Hardware) -> list[str]:
    """If `best` offloads, a sentence on what that takes, and on how to do without."""
    need = f"Offload needs {best.host_bytes / GIB:.0f} GiB of host memory on a node."
    if best.choice.offload == "none":
        return [need] if best.choice.offloads_activations else []
    without = next((estimate for estimate in layouts if estimate.fits and estimate.choice.offload == "none"), None)
    if without:
        slower = without.seconds.total / best.seconds.total
        return [f"{need} The best without it ({without.choice}) takes {slower:.2f} times as long."]
    for keep_batch in (True, False):
        if larger := remedies.smallest_cluster(setup, hardware, keep_batch, quick=True):
            return [f"{need} It would fit without on {_cluster(setup, larger)}."]
    return [need]


def _other_way_to_batch(setup: TrainingSetup, best: Estimate, hardware: Hardware) -> list[str]:
    """A sentence, if the job would be clearly faster with `batch.micro` than without, or the other way round."""
    filling = with_micro(setup, None)
    if not filling.fills_memory:
        return []
    other = with_micro(setup, 1) if setup.fills_memory else filling
    engine = best.choice.engine
    rivals = estimates(other, hardware, among=lambda choice: choice.engine == engine and is_plain(choice, best))
    if not rivals or not rivals[0].fits:
        return []
    rival = rivals[0]
    share = rival.seconds.total / best.seconds.total
    if share > _CLEARLY_FASTER:
        return []
    way = "With batch.micro, which may use more of the memory" if setup.fills_memory else "Without batch.micro"
    return [f"{way}, the best ({rival.choice}) takes {share:.2f} times as long."]


def _need(estimate: Estimate, hardware: Hardware) -> str:
    """The memory for lack of which a layout does not fit."""
    if estimate.memory.total > hardware.usable_bytes:
        return f"{estimate.memory.total / GIB:.1f} GiB a device"
    return f"{estimate.host_bytes / GIB:.1f} GiB of host memory"


def _nothing_fits(
    setup: TrainingSetup, hardware: Hardware, layouts: list[Estimate], clusters: list[Estimate]
) -> Finding:
    """The error for a job that does not fit. Its fix names `clusters`, and the other changes that would do."""
    layout = setup.layout
    fit_the_device = [estimate for estimate in layouts if estimate.memory.total <= hardware.usable_bytes]
    nearest = min(fit_the_device, key=lambda estimate: estimate.host_bytes, default=layouts[0])
    message = (
        f"No layout fits {layout.shape} devices of {hardware.device_bytes / GIB:.1f} GiB. "
        f"The nearest ({nearest.choice}) needs {_need(nearest, hardware)}, and a layout may take {USABLE:.0%}."
    )
    ways = [f"use {_cluster(setup, cluster)}" for cluster in clusters]
    if length := remedies.longest_length(setup, hardware):
        ways.append(f"set train.max_length to {length}")
    if targets := remedies.lora_targets_that_fit(setup, hardware):
        names = targets if isinstance(targets, str) else f"[{', '.join(targets)}]"
        ways.append(f"train a LoRA adapter (train.use_peft, with lora_target_modules: {names})")
    if not clusters:
        message += f"\nMore nodes do not help: no layout fits on up to {remedies.MAX_NODES} of them."
        if setup.quantized_element:
            message += " That is with a copy of the quantized weights in each DP group."
        ways.append("use hosts with more memory" if fit_the_device else "use devices with more memory")
    return setup.job.finding("does-not-fit", "cluster.nodes", message, ",\n  or ".join(ways) + ".")


def _cluster(setup: TrainingSetup, found: Estimate) -> str:
    """The nodes of a layout that fits, with the batch that it needs and with what would slow it."""
    layout = found.layout
    text = f"{layout.nodes} nodes" if layout.nodes > 1 else "1 node"
    if setup.layout.has_unequal_nodes:
        text += f" of {layout.most_procs} devices each"
    if layout.global_batch != setup.job.batch.global_:
        text += f" with batch.global {layout.global_batch}"
    costs = []
    if layout.tp_spans_nodes:
        costs.append("TP between nodes")
    if found.choice.offload != "none":
        costs.append("offload")
    if costs:
        text += f" (with {' and '.join(costs)})"
    return text


def _caveats(setup: TrainingSetup) -> list[Finding]:
    """A note for each assumption that makes this job's estimates rougher than usual."""
    job = setup.job
    model = setup.model
    config = model.config
    doubts = []
    if not has_known_sizes(config):
        doubts.append(f"The {config.name!r} family is estimated as if its language model had Llama's layers.")
    if not tested_family(config.model_type, config.text_type) and not objections(setup, tp=2):
        doubts.append("It is split by its transformers TP plan: run `mnlaunch verify` before you queue TP.")
    if setup.has_images and setup.seen_lengths is None:
        doubts.append("Half of each row's tokens are taken to be images. Run `mnlaunch data JOB` to count them.")
    elif model.towers and not setup.has_images:
        doubts.append("The data is taken to be text, on which the other towers are frozen. Images need more memory.")
    if not has_known_towers(config):
        doubts.append("Its other towers are counted as plain transformers, without their projectors.")
    if model.experts > 1:
        doubts.append("Tokens are taken to spread evenly over the experts. A busy rank needs more memory and time.")
    if setup.quantized and not setup.quantized_element:
        doubts.append("Quantized weights are counted at the job's precision, so they take less than is shown.")
    elif setup.quantized:
        doubts.append("Each DP replica is taken to hold the quantized weights. At tp 1, ZeRO-3 can shard some formats.")
    if job.train.get("freeze"):
        doubts.append("The layers of train.freeze are counted as trained, so they take less than is shown.")
    if job.script:
        doubts.append(doubt_of_plan(job))
    if depends_on_micro_batch(job):
        doubts.append("The loss depends on which rows share a micro-batch, so every layout keeps batch.micro.")
    if setup.eager_attention:
        doubts.append("Eager attention keeps its scores, which are counted roughly. sdpa does not keep them.")
    return [Finding("estimate-rough", doubt, severity="info") for doubt in doubts]


def _validated(setup: TrainingSetup) -> list[Finding]:
    """Raises what no layout would fix. What is wrong with the job's own layout is returned as warnings."""
    layout = setup.layout
    arithmetic = arithmetic_findings(setup.job, layout.nodes, layout.procs_per_node)
    findings = [finding for finding in arithmetic if finding.severity == "error"]
    findings += job_findings(setup.job, slurm=True, config=setup.model.config)
    on_any_layout = [finding for finding in findings if finding.code not in LAYOUT_CODES]
    if not ok(on_any_layout):
        raise UsageError(*on_any_layout)

    warnings = [replace(finding, severity="warning") for finding in dict.fromkeys(findings)]
    explains_tp = any(warning.code.startswith(("tp-un", "script-")) for warning in warnings)
    if layout.world_size > 1 and not explains_tp:
        against_tp = objections(setup, tp=2)
        if against_tp:
            message = f"No layout has TP. {against_tp[0].message}"
            warnings.append(replace(against_tp[0], message=message, fix="", severity="info"))
    return warnings
