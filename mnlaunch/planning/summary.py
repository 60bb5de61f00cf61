"""Prints a plan's answer: the layout to take, its time and memory, and what the figures rest on."""

from mnlaunch.planning.advice import Plan, size
from mnlaunch.planning.duration import duration_of
from mnlaunch.planning.hardware import GIB
from mnlaunch.planning.search import Estimate
from mnlaunch.planning.setup import TrainingSetup, elements


def render(plan: Plan, hardware_notes: list[str]) -> str:
    """The plan as text, without its table. `hardware_notes` say where the hardware's figures are from."""
    best = plan.recommended
    if best is None:
        lines = ["No layout fits this cluster."]
    else:
        lines = [
            f"Recommended: {best.choice}.",
            *_labelled("Time", _time(plan, best)),
            *_labelled("Memory", [_memory(plan, best)]),
            *_labelled("Job", [_own_layout(plan, best)]),
            "",
            "Why:",
            *(f"  {reason}" for reason in plan.reasons),
        ]
    lines += ["", "Planned for:", *(f"  {line}" for line in [*_workload(plan.setup), *hardware_notes])]
    return "\n".join(lines)


def _labelled(label: str, lines: list[str]) -> list[str]:
    first, *rest = lines
    return [f"  {label:<8}{first}", *(f"  {'':<8}{line}" for line in rest)]


def _time(plan: Plan, best: Estimate) -> list[str]:
    setup = plan.setup
    duration = duration_of(setup, best)
    time = _hours(duration.hours)
    if setup.cuda:
        time += f" and {_rounded(duration.device_hours)} GPU-hours"
    steps = f"{duration.steps:,} steps" if duration.steps > 1 else "1 step"
    if not duration.is_whole_run:
        steps = f"each {steps}"
    lines = [f"About {time} for {steps}, at {_rounded(duration.step_seconds)} s a step."]
    if setup.job.script:
        lines.append("Generation and whatever else the script does are not counted.")
    elif not duration.is_whole_run:
        lines.append("For the whole run, run `mnlaunch data JOB` or set train.max_steps.")
    elif setup.seen_lengths is None:
        lines.append("That is for rows of full length: `mnlaunch data JOB` measures them.")
    lines.append("A rough figure, without loading, evaluation and saving.")
    return lines


def _memory(plan: Plan, best: Estimate) -> str:
    device = "GPU" if plan.setup.cuda else "rank"
    used = f"{best.memory.total / GIB:.1f} of {plan.hardware.device_bytes / GIB:.1f} GiB a {device}"
    return f"{used}, {best.host_bytes / GIB:.0f} GiB a host. A checkpoint is {size(best.checkpoint_bytes)}."


def _own_layout(plan: Plan, best: Estimate) -> str:
    own = plan.current
    if own is best:
        return "It has this layout already."
    if own is None:
        verdict = "is refused"
    elif not own.fits:
        verdict = "does not fit"
    else:
        verdict = f"takes {own.seconds.total / best.seconds.total:.2f} times as long"
    return f"Its own layout {verdict}. --write changes it."


def _workload(setup: TrainingSetup) -> list[str]:
    """A line on the model, and one on a step."""
    model = setup.model
    layout = setup.layout
    details = []
    if model.active_parameters < model.parameters:
        details.append(f"{_count(model.active_parameters)} active")
    if model.towers:
        state = "trained" if setup.trains_tower else "frozen"
        details.append(f"{_count(model.tower_parameters)} in {state} towers")
    title = f"{model.config.name}, {_count(model.parameters)} parameters"
    if details:
        title += f" ({', '.join(details)})"
    if setup.lora:
        title += f", LoRA of {_count(elements(setup.trained(model)))}"
    batch = str(layout.global_batch)
    if setup.method.row_form == "pair":
        batch += " pairs x 2"
    tokens = f"{setup.lengths.mean:.0f} tokens"
    if round(setup.lengths.mean) < setup.length:
        tokens += f" (the longest {setup.length})"
    cluster = f"{layout.shape} ranks"
    return [f"{title}, {setup.job.precision}.", f"{batch} x {tokens} a step on {cluster}."]


def _hours(hours: float) -> str:
    if hours < 1 / 60:
        return f"{_rounded(hours * 3600)} seconds"
    if hours < 1:
        return f"{_rounded(hours * 60)} minutes"
    return f"{_rounded(hours)} hours"


def _rounded(value: float) -> str:
    """Two significant digits, which is all that an estimate of time has."""
    rounded = float(f"{value:.2g}")
    if rounded >= 10:
        return f"{rounded:,.0f}"
    if rounded >= 1:
        return f"{rounded:.1f}"
    return f"{rounded:.4f}".rstrip("0").rstrip(".")


def _count(parameters: float) -> str:
    if parameters >= 999.5e6:
        return f"{parameters / 1e9:.3g}B"
    return f"{parameters / 1e6:.3g}M"
