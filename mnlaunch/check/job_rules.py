"""Rules for a job file: by itself, and against the other files that were given with it."""

from collections.abc import Iterator
from typing import NamedTuple

from mnlaunch.check.environment_rules import variable_findings
from mnlaunch.check.master_rules import is_loopback
from mnlaunch.check.script import Script
from mnlaunch.check.setups import STAGE, TP, LaunchSetup
from mnlaunch.check.sources import Setting
from mnlaunch.check.trainer_flags import retired_findings
from mnlaunch.cluster import gloo
from mnlaunch.configs.sbatch_options import requested_size
from mnlaunch.findings import Finding, UsageError, ok
from mnlaunch.job.layout import arithmetic_findings
from mnlaunch.job.schema import Job, folded
from mnlaunch.job.script import TRL_SCRIPTS
from mnlaunch.job.text import read_text
from mnlaunch.preflight.checks.master import malformed
from mnlaunch.validation.trl_scripts import unchecked_options
from mnlaunch.validation.validate import job_findings


class _SharedValue(NamedTuple):
    """Something that both the job and another file state. A value is None where it is unset or unknown."""

    job_key: str
    in_job: object
    in_file: object
    at: Setting


def own_findings(job: Job) -> Iterator[Finding]:
    """The faults in a job that loading it does not raise."""
    cluster = job.cluster
    findings = job_findings(job, slurm=True)
    yield from findings
    if ok(findings):
        requested = requested_size(job)
        nodes = cluster.nodes or requested.nodes
        procs = cluster.procs_per_node or requested.gpus
        if nodes and procs:
            yield from arithmetic_findings(job, nodes, procs)
    yield from unchecked_options(job)
    yield from _retired_options(job)
    yield from _master_address(job)
    uses_gloo = cluster.device == "cpu" or gloo.is_used_on_gpus(job)
    for name, value in job.env.items():
        line = job.finding("", ("env", name), "", "").line  # the job locates a key only through a finding
        at = Setting(name, value, job.file, line)
        yield from variable_findings(at, cluster.nodes, uses_gloo)


def _retired_options(job: Job) -> Iterator[Finding]:
    """For a user's script. The built-in trainers and TRL's scripts refuse any option that they lack."""
    if not job.script or not job.trainer_flags or job.script.startswith(TRL_SCRIPTS):
        return
    try:
        code = read_text(job.script_file or "")
    except UsageError:
        code = None
    options = {}
    for name, value in job.train.items():
        place = job.finding("", ("train", name), "", "")
        options[folded(name)] = Setting(name, value, place.file or "", place.line)
    yield from retired_findings(options, code)


def _master_address(job: Job) -> Iterator[Finding]:
    address = job.cluster.master_addr
    nodes = job.cluster.nodes
    if not address or nodes == 1:
        return
    if nodes and is_loopback(address):
        message = f"cluster.master_addr is {address}, so the nodes meet only if they share a machine."
        fix = "give node 0's address, unless you run it with --local."
        yield job.finding("master-address-invalid", "cluster.master_addr", message, fix, "warning")
    elif problem := malformed(address):
        yield job.finding(problem.code, "cluster.master_addr", problem.message, "give a bare address or host name.")


def disagreements(job: Job, setups: list[LaunchSetup], scripts: list[Script]) -> Iterator[Finding]:
    """A finding for each value that the job states in one way and the other files in another."""
    values = [_allocated_nodes(job, script) for script in scripts]
    for setup in setups:
        values += _layout_values(job, setup)
        values += _engine_values(job, setup)
        values += _training_values(job, setup)
    for key, in_job, in_file, at in values:
        if at and in_job is not None and in_file is not None and in_job != in_file:
            message = f"{key} is {in_job} in {job.file}, but this file makes it {in_file}."
            yield at.finding("contradiction", message, "correct one, or regenerate the files with `mnlaunch generate`.")


def _allocated_nodes(job: Job, script: Script) -> _SharedValue:
    at = script.directives["nodes"]
    training_nodes = at.count
    if training_nodes:
        training_nodes -= job.supervise.spare_nodes
    return _SharedValue("cluster.nodes", job.cluster.nodes, training_nodes, at)


def _layout_values(job: Job, setup: LaunchSetup) -> Iterator[_SharedValue]:
    flags = setup.flags
    yield _SharedValue("cluster.nodes", job.cluster.nodes, setup.machines, flags["num_machines"])
    if not job.cluster.has_unequal_nodes:  # or else each node's command has its own --num_processes
        yield _SharedValue("cluster.procs_per_node", job.cluster.procs_per_node, setup.per_node, flags["num_processes"])
    yield _SharedValue("parallel.zero_stage", job.parallel.zero_stage, setup.stage, setup.ds[STAGE])
    yield _SharedValue("parallel.tp", job.parallel.tp, setup.tp, setup.ds[TP] or setup.ds[STAGE])


def _engine_values(job: Job, setup: LaunchSetup) -> Iterator[_SharedValue]:
    parallel = job.parallel
    mode = setup.flags["distributed_type"]
    fsdp = setup.fsdp
    if fsdp:
        offload = "all" if fsdp.offload.switch else "none"
        yield _SharedValue("parallel.engine", parallel.engine, "fsdp2", setup.flags["use_fsdp"] or mode)
        yield _SharedValue("parallel.zero_stage", parallel.zero_stage, fsdp.stage, fsdp.sharding)
        yield _SharedValue("parallel.tp", parallel.tp, fsdp.size("tp"), fsdp.axis("tp") or mode)
        yield _SharedValue("parallel.offload", parallel.offload, offload, fsdp.offload)
    elif setup.uses_deepspeed:
        yield _SharedValue("parallel.engine", parallel.engine, "deepspeed", mode)


def _training_values(job: Job, setup: LaunchSetup) -> Iterator[_SharedValue]:
    micro = setup.micro.count
    accumulation = setup.accumulation.count
    dp = (setup.world or 0) // setup.tp
    yield _SharedValue("batch.micro", job.batch.micro, micro, setup.micro)
    if micro and accumulation and dp:
        yield _SharedValue("batch.global", job.batch.global_, micro * accumulation * dp, setup.accumulation)
    if setup.precisions:
        deciding = setup.precisions[0]
        yield _SharedValue("precision", job.precision, deciding.name, deciding.at)
