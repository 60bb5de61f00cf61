"""Checks a job file, and compares it with the other files that were given with it."""

from collections.abc import Iterator

from mnlaunch.check.environment_rules import variable_findings
from mnlaunch.check.fsdp_rules import job_pairs
from mnlaunch.check.master_rules import is_loopback
from mnlaunch.check.script import Script
from mnlaunch.check.setups import STAGE, TP, LaunchSetup
from mnlaunch.check.sources import Setting
from mnlaunch.configs.sbatch_options import requested_size
from mnlaunch.findings import Finding, ok
from mnlaunch.job.layout import arithmetic_findings
from mnlaunch.job.schema import Job
from mnlaunch.preflight.checks.master import malformed
from mnlaunch.validation.validate import job_findings


def own_findings(job: Job) -> Iterator[Finding]:
    """What loading the job does not raise."""
    cluster = job.cluster
    findings = job_findings(job, slurm=True)
    yield from findings
    if ok(findings):
        asked_nodes, asked_gpus = requested_size(job)
        nodes, procs = cluster.nodes or asked_nodes, cluster.procs_per_node or asked_gpus
        yield from arithmetic_findings(job, nodes, procs) if nodes and procs else ()
    if (cluster.nodes or 1) > 1 and is_loopback(cluster.master_addr or ""):
        message = f"cluster.master_addr is {cluster.master_addr}, so the nodes meet only if they share a machine."
        fix = "give node 0's address, unless you run it with --local."
        yield job.finding("master-address-invalid", "cluster.master_addr", message, fix, "warning")
    elif cluster.master_addr and cluster.nodes != 1 and (problem := malformed(cluster.master_addr)):
        yield job.finding(problem.code, "cluster.master_addr", problem.message, "give a bare address or host name.")
    for name, value in job.env.items():
        line = job.finding("", ("env", name), "", "").line
        yield from variable_findings(Setting(name, value, job.file, line), cluster.nodes, cluster.device == "cpu")


def disagreements(job: Job, setups: list[LaunchSetup], scripts: list[Script]) -> Iterator[Finding]:
    pairs: list[tuple[str, object, object, Setting]] = []
    for script in scripts:
        asked = script.directives["nodes"]
        pairs.append(
            ("cluster.nodes", job.cluster.nodes, asked.count and asked.count - job.supervise.spare_nodes, asked)
        )
    for setup in setups:
        dp = setup.world // setup.tp if setup.world else 0
        batch = (setup.micro.count or 0) * (setup.accumulation.count or 0) * dp
        pairs += [
            ("cluster.nodes", job.cluster.nodes, setup.machines, setup.flags["num_machines"]),
            ("cluster.procs_per_node", job.cluster.procs_per_node, setup.per_node, setup.flags["num_processes"]),
            ("parallel.zero_stage", job.parallel.zero_stage, setup.stage, setup.ds[STAGE]),
            ("parallel.tp", job.parallel.tp, setup.tp, setup.ds[TP] or setup.ds[STAGE]),
            *job_pairs(job, setup),
            ("batch.micro", job.batch.micro, setup.micro.count, setup.micro),
            ("batch.global", job.batch.global_, batch or None, setup.accumulation),
            *(("precision", job.precision, name, at) for name, at in setup.precisions[:1]),
        ]
    for key, ours, theirs, at in pairs:
        if at and None not in (ours, theirs) and ours != theirs:
            message = f"{key} is {ours} in {job.file}, but this file makes it {theirs}."
            yield at.finding("contradiction", message, "correct one, or regenerate the files with `mnlaunch generate`.")
