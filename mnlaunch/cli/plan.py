"""`mnlaunch plan`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mnlaunch.cli.options import JobFile, Json, Overrides
from mnlaunch.cli.output import conclude, reporting
from mnlaunch.findings import Failure, UsageError, printable

if TYPE_CHECKING:
    from mnlaunch.job.schema import Job
    from mnlaunch.measure.measurement import Comparison
    from mnlaunch.planning.advice import Plan
    from mnlaunch.planning.hardware import Hardware, Measured
    from mnlaunch.planning.search import Estimate


def plan(
    job_file: JobFile,
    device_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Of one GPU, as in 80GB.")] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Of one node, as in 512GB.")] = None,
    bandwidth: Annotated[str | None, typer.Option(metavar="RATE", help="Out of one node, as in 100Gbit.")] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take those three from the output of `preflight --json`.")
    ] = None,
    model_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model's config.json, where the model is not at hand.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every layout.")] = False,
    write: Annotated[bool, typer.Option("--write", help="Put the recommended layout in the job file.")] = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Run rank 0 of the job's layout here, for its real memory and time.")
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """List the layouts with their memory and traffic, and recommend one."""
    from mnlaunch.families.catalog import shape_of
    from mnlaunch.families.config import find_config, read_config
    from mnlaunch.planning import advice, hardware, table
    from mnlaunch.planning.setup import TrainingSetup, load_to_plan, starting_layout
    from mnlaunch.planning.write import write_choice

    with reporting(as_json):
        job = load_to_plan(job_file, overrides or [])
        flags = hardware.Measured(
            device_bytes=hardware.parse_memory(device_memory, "--device-memory") if device_memory else None,
            host_bytes=hardware.parse_memory(host_memory, "--host-memory") if host_memory else None,
            network=hardware.parse_bandwidth(bandwidth, "--bandwidth") if bandwidth else None,
        )
        nodes, procs, machines, notes = _cluster(job, flags, hardware.read_report(report) if report else None)
        model = shape_of(read_config(model_config or find_config(job, download=True)))
        result = advice.make_plan(
            TrainingSetup(job, starting_layout(job, nodes, procs), model, machines.cuda), machines
        )
        if not as_json:
            typer.echo(printable(table.render(result, notes, everything)))
        findings = result.findings
        if write and result.recommended:
            findings = [*findings, write_choice(job, result.recommended, overrides or ())]
        details = result.to_dict()
        if measure:
            try:
                comparison = _measure(result, result.recommended if write else result.current)
            except Failure as failure:
                conclude([*findings, *failure.findings], as_json, status=failure.exit_status, **details, measured=None)
            if not as_json:
                typer.echo(printable(f"\n{comparison}"))
            findings = [*findings, *comparison.findings(job)]
            details["measured"] = comparison.to_dict()
        conclude(findings, as_json, **details)


def _measure(result: "Plan", estimate: "Estimate | None") -> "Comparison":
    from mnlaunch.measure.launch import measure, refusal
    from mnlaunch.measure.measurement import Comparison
    from mnlaunch.planning.search import with_choice

    if estimate is None:
        message = "There is no layout to measure: the job's own is refused, or with --write none fits."
        fix = "set a layout from the table, or add --write to take the recommended one."
        raise Failure(result.setup.job.finding("measure-failed", "parallel", message, fix))
    setup = with_choice(result.setup, estimate.choice, estimate.layout)
    if reason := refusal(setup):
        raise Failure(reason)
    typer.echo(f"Measuring rank 0 of {estimate.choice}: loading, then four steps.", err=True)
    return Comparison(measure(setup), estimate, result.hardware)


def _cluster(job: "Job", flags: "Measured", report: "Measured | None") -> tuple[int, int, "Hardware", list[str]]:
    """The cluster's size and hardware, and where each figure is from: a flag, the report, this machine or a guess."""
    from mnlaunch.cluster.gpus import visible_gpus
    from mnlaunch.cluster.limits import usable_memory
    from mnlaunch.cluster.placement import known
    from mnlaunch.configs.sbatch_options import requested_size
    from mnlaunch.planning.hardware import GIB, Measured, hardware_of

    report = report or Measured()
    cuda = report.cuda is not False if job.cluster.device == "auto" else job.cluster.device == "cuda"
    gpus = visible_gpus(os.environ) if cuda else []
    here = Measured(
        device_bytes=min((gpu.total_bytes for gpu in gpus if gpu.total_bytes), default=None),
        host_bytes=None if cuda else usable_memory(),
    )
    stated = known(job, os.environ)
    asked_nodes, asked_gpus = requested_size(job)
    nodes = stated.nodes if job.cluster.nodes or stated.nodes > 1 else asked_nodes or report.nodes or 1
    procs = stated.procs_per_node or asked_gpus or report.procs_per_node or len(gpus) or (None if cuda else 1)
    if procs is None:
        message = "cluster.procs_per_node is not set, and there are no GPUs here to count."
        fix = "set it, or pass --set cluster.procs_per_node=8. To plan for CPUs, set cluster.device to cpu."
        raise UsageError(job.finding("missing-key", "cluster.procs_per_node", message, fix))

    facts, origins = Measured(local=report.local), {}
    for origin, given in (("this machine's", here), ("measured by preflight", report), ("given", flags)):
        for name in ("device_bytes", "host_bytes", "network"):
            if getattr(given, name):
                facts, origins[name] = replace(facts, **{name: getattr(given, name)}), origin
    machines = hardware_of(cuda, procs, facts)
    device = origins.get("device_bytes", "assumed: see --device-memory" if cuda else "a rank's share of the host")
    notes = [f"Device: {machines.device_bytes / GIB:.1f} GiB ({device})."]
    if machines.host_bytes:
        notes.append(f"Host: {machines.host_bytes / GIB:.1f} GiB ({origins['host_bytes']}).")
    if nodes > 1:
        notes.append(
            f"Network: {machines.network * 8e-9:.3g} Gbit/s ({origins.get('network', 'assumed: see --report')})."
        )
    return nodes, procs, machines, [" ".join(notes)]
