"""`mnlaunch plan`: recommends a layout, and estimates its memory and time."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from mnlaunch.cli.options import JobFile, Json, Overrides
from mnlaunch.cli.output import conclude, reporting
from mnlaunch.findings import Failure, UsageError, printable

if TYPE_CHECKING:
    from mnlaunch.job.procs import Procs
    from mnlaunch.job.schema import Job
    from mnlaunch.measure.measurement import Comparison
    from mnlaunch.planning.advice import Plan
    from mnlaunch.planning.hardware import Hardware, Measured
    from mnlaunch.planning.search import Estimate


class _ClusterToPlan(NamedTuple):
    """The cluster that a plan is for. `notes` give its hardware, and say where each figure is from."""

    nodes: int
    procs_per_node: "Procs"
    hardware: "Hardware"
    notes: list[str]


def plan(
    job_file: JobFile,
    gpu: Annotated[str | None, typer.Option(metavar="MODEL", help="The GPUs' model, as in H100 or A100-40GB.")] = None,
    device_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Of one GPU, as in 80GB.")] = None,
    host_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Of one node, as in 512GB.")] = None,
    bandwidth: Annotated[str | None, typer.Option(metavar="RATE", help="Out of one node, as in 100Gbit.")] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take those four from the output of `preflight --json`.")
    ] = None,
    model_config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The model's config.json, where the model is not at hand.")
    ] = None,
    with_table: Annotated[bool, typer.Option("--table", help="Compare the best layouts in a wide table.")] = False,
    everything: Annotated[bool, typer.Option("--all", help="List every layout in that table.")] = False,
    write: Annotated[bool, typer.Option("--write", help="Put the recommended layout in the job file.")] = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="Run rank 0 of the job's layout here, for its real memory and time.")
    ] = False,
    overrides: Overrides = None,
    as_json: Json = False,
) -> None:
    """Recommend a layout, with its memory, hours and GPU-hours."""
    from mnlaunch.cli.data_length import lengths_of_data
    from mnlaunch.families.adapter import with_adapter_options
    from mnlaunch.families.catalog import shape_of
    from mnlaunch.families.config import find_config, read_config
    from mnlaunch.planning import advice, hardware, summary, table
    from mnlaunch.planning.setup import TrainingSetup, load_to_plan, starting_layout
    from mnlaunch.planning.write import write_choice

    with reporting(as_json):
        job = load_to_plan(job_file, overrides or [])
        named = hardware.parse_gpu(gpu, "--gpu") if gpu else hardware.Measured()
        from_flags = hardware.Measured(
            gpu=named.gpu,
            device_bytes=hardware.parse_memory(device_memory, "--device-memory")
            if device_memory
            else named.device_bytes,
            host_bytes=hardware.parse_memory(host_memory, "--host-memory") if host_memory else None,
            network=hardware.parse_bandwidth(bandwidth, "--bandwidth") if bandwidth else None,
        )
        from_report = hardware.read_report(report) if report else hardware.Measured()
        cluster = _cluster_to_plan(job, from_flags, from_report)
        model = shape_of(read_config(model_config or find_config(job, download=True)))
        layout = starting_layout(job, cluster.nodes, cluster.procs_per_node)
        lengths, length_notes = lengths_of_data(job)
        setup = TrainingSetup(with_adapter_options(job), layout, model, cluster.hardware.cuda, lengths)
        result = advice.make_plan(setup, cluster.hardware)

        if not as_json:
            typer.echo(printable(summary.render(result, cluster.notes)))
            if with_table or everything:
                typer.echo(f"\n{table.render(result, everything)}")
            elif result.layouts:
                typer.echo("--table compares the layouts.")
        findings = [*result.findings, *length_notes]
        if write and result.recommended:
            findings.append(write_choice(job, result.recommended, overrides or ()))
        details = result.to_dict()
        if measure:
            try:
                comparison = _measure(result, result.recommended if write else result.current)
            except Failure as failure:
                conclude([*findings, *failure.findings], as_json, status=failure.exit_status, **details, measured=None)
            if not as_json:
                typer.echo(printable(f"\n{comparison}"))
            findings += comparison.findings(job)
            details["measured"] = comparison.to_dict()
        conclude(findings, as_json, **details)


def _measure(result: "Plan", estimate: "Estimate | None") -> "Comparison":
    """Run rank 0 of the estimate's layout on this machine, and set what it used beside the estimate."""
    from mnlaunch.measure.launch import measure, refusal
    from mnlaunch.measure.measurement import Comparison
    from mnlaunch.planning import search
    from mnlaunch.planning.choice import with_choice

    if estimate is None:
        message = "There is no layout to measure: the job's own is refused, or with --write none fits."
        fix = "set a layout from --table, or add --write to take the recommended one."
        raise Failure(result.setup.job.finding("measure-failed", "parallel", message, fix))
    # The measured rows all have the greatest length, so the time is estimated for such rows too.
    setup = with_choice(result.setup, estimate.choice, estimate.layout).with_length(result.setup.length)
    estimate = search.estimate(setup, result.hardware)
    setup = estimate.room.spent_in(setup)
    if reason := refusal(setup):
        raise Failure(reason)
    typer.echo(f"Measuring rank 0 of {estimate.choice}: loading, then four steps.", err=True)
    return Comparison(measure(setup), estimate, result.hardware)


def _cluster_to_plan(job: "Job", from_flags: "Measured", from_report: "Measured") -> _ClusterToPlan:
    """The cluster's size and hardware. A flag comes before preflight's report, and that before this machine."""
    from mnlaunch.cluster.gpus import visible_gpus
    from mnlaunch.cluster.limits import usable_memory
    from mnlaunch.planning.hardware import Measured, hardware_of, slowest_gpu

    cuda = job.cluster.device == "cuda"
    if job.cluster.device == "auto":
        cuda = from_report.cuda is not False

    if cuda:
        gpus = visible_gpus(os.environ)
        smallest_gpu = min((gpu.total_bytes for gpu in gpus if gpu.total_bytes), default=None)
        from_here = Measured(device_bytes=smallest_gpu, gpu=slowest_gpu([gpu.name for gpu in gpus]))
        procs_here = len(gpus)
    else:
        from_here = Measured(host_bytes=usable_memory())
        procs_here = 1
    nodes, procs = _cluster_size(job, from_report, procs_here)

    figures = Measured(local=from_report.local)
    origins: dict[str, str] = {}
    sources = {"this machine's": from_here, "measured by preflight": from_report, "given": from_flags}
    for origin, source in sources.items():
        if source.gpu != figures.gpu and source.gpu:  # an earlier source's memory is that of another GPU
            figures = replace(figures, device_bytes=None)
            origins.pop("device_bytes", None)
        elif source.device_bytes and origins.get("gpu") == "this machine's":  # and this is not the GPU that is here
            figures = replace(figures, gpu=None)
            del origins["gpu"]
        for name in ("gpu", "device_bytes", "host_bytes", "network"):
            if value := getattr(source, name):
                figures = replace(figures, **{name: value})
                origins[name] = origin
    hardware = hardware_of(cuda, procs, figures)
    return _ClusterToPlan(nodes, procs, hardware, _hardware_notes(hardware, origins, nodes))


def _cluster_size(job: "Job", from_report: "Measured", procs_here: int) -> tuple[int, "Procs"]:
    """The nodes and the ranks on each: from the job, its `slurm` section, the report or this machine, in that order."""
    from mnlaunch.cluster.placement import known
    from mnlaunch.configs.sbatch_options import requested_size

    stated = known(job, os.environ)
    requested = requested_size(job)
    nodes = stated.nodes
    if nodes == 1 and not job.cluster.nodes:  # that is only the default
        nodes = requested.nodes or from_report.nodes or 1
    procs = stated.procs_per_node or requested.gpus or from_report.procs_per_node or procs_here
    if isinstance(procs, tuple) and len(procs) != nodes:  # the report's nodes are not the job's
        procs = min(procs)
    if not procs:
        message = "cluster.procs_per_node is not set, and there are no GPUs here to count."
        fix = "set it, or pass --set cluster.procs_per_node=8. To plan for CPUs, set cluster.device to cpu."
        raise UsageError(job.finding("missing-key", "cluster.procs_per_node", message, fix))
    return nodes, procs


def _hardware_notes(hardware: "Hardware", origins: dict[str, str], nodes: int) -> list[str]:
    from mnlaunch.planning.hardware import GIB

    notes = []
    device_default = "a rank's share of the host"
    if hardware.cuda:
        notes.append(f"GPU: {hardware.gpu} ({origins.get('gpu', 'assumed: see --gpu')}).")
        device_default = "that GPU's usual size" if "gpu" in origins else "assumed: see --device-memory"
    notes.append(f"Device: {hardware.device_bytes / GIB:.1f} GiB ({origins.get('device_bytes', device_default)}).")
    if hardware.host_bytes:
        notes.append(f"Host: {hardware.host_bytes / GIB:.1f} GiB ({origins['host_bytes']}).")
    if nodes > 1:
        network_origin = origins.get("network", "assumed: see --report")
        notes.append(f"Network: {hardware.network * 8e-9:.3g} Gbit/s ({network_origin}).")
    return notes
