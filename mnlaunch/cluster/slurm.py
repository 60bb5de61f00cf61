"""What Slurm gave this process, read from the environment alone: containers often lack scontrol."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from mnlaunch.configs.sbatch import FIRST_PORT, PORTS
from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.job.schema import Job

MAX_HOSTS = 65536

_INTERACTIVE_STEP = "4294967290"  # the shell that salloc opens
_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
# Faults that another node would not have. A wrong flag or a missing file follows the job wherever it goes.
_NODE_FAULTS = {
    "gpu-unhealthy",
    *("node-missing", "master-unreachable", "master-unresolvable", "peer-blocked", "mtu-blackhole", "slow-link"),
    *("interface-missing", "interface-unreachable", "version-mismatch", "gpu-unavailable", "host-limit"),
    *("path-missing", "path-unwritable", "disk-full", "storage-hung", "collective-failed", "compiler-missing"),
}


@dataclass(frozen=True)
class Allocation:
    """The nodes of this `srun`, or of the whole job where no `srun` started this process."""

    job_id: int
    nodes: int
    names: tuple[str, ...]
    node_rank: int | None  # None outside srun
    tasks_per_node: int
    gpus_on_node: int | None
    gpus_per_node: int | None  # as asked for, so the same on every node
    gpus_per_task: int | None

    @property
    def port(self) -> int:
        return FIRST_PORT + self.job_id % PORTS


def allocation(environ: Mapping[str, str]) -> Allocation | None:
    def first(*names: str) -> str:
        return next((environ[f"SLURM_{name}"] for name in names if environ.get(f"SLURM_{name}")), "")

    names = _by_component(expand_hostlist(first("STEP_NODELIST", "JOB_NODELIST", "NODELIST")), environ)
    nodes = len(names) or _number(first("STEP_NUM_NODES", "JOB_NUM_NODES", "NNODES"))
    if not nodes:
        return None
    step = first("STEP_ID", "STEPID")
    # The batch script has a SLURM_NODEID too, though it runs once.
    in_step = step != _INTERACTIVE_STEP if step else environ.get("ENVIRONMENT") != "BATCH"
    # A heterogeneous step's list is sorted while SLURM_NODEID counts by component, so the list alone gives the rank.
    name = environ.get("SLURMD_NODENAME")
    node_rank = names.index(name) if name in names else _number(first("NODEID", "PROCID"))
    tasks = re.findall(r"(?:^|,)([0-9]{1,9})", first("STEP_TASKS_PER_NODE", "TASKS_PER_NODE", "NTASKS_PER_NODE"))
    # Each release of Slurm has its own name for this: `gpu:per_task:1`, `gres/gpu=1`, `gres:gpu:a100:1`.
    binding = first("TRES_PER_TASK") + "," + (first("TRES_BIND") or environ.get("SLURMD_TRES_BIND", ""))
    per_task = re.search(r"gpu(?::(?!single|m\w+_gpu)[^:=,]+)?[:=]([0-9]{1,9})(?:[,+]|$)", binding)
    return Allocation(
        job_id=_number(first("JOB_ID", "JOBID")) or 0,
        nodes=nodes,
        names=names,
        node_rank=node_rank if in_step else None,
        tasks_per_node=max(map(int, tasks), default=1),
        gpus_on_node=_number(first("GPUS_ON_NODE")),
        gpus_per_node=_number(first("GPUS_PER_NODE")),
        gpus_per_task=int(per_task[1]) if per_task else _number(first("GPUS_PER_TASK")),
    )


def _by_component(names: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
    """A heterogeneous job's first component goes first: its batch script runs there, and may have named the master."""
    components: dict[str, int] = {}
    for index in itertools.count():
        if not (hostlist := environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{index}")):
            break
        components |= dict.fromkeys(expand_hostlist(hostlist), index)
    return tuple(sorted(names, key=lambda name: components.get(name, 0)))


def _number(text: str) -> int | None:
    """A count, which may follow a GPU type, as in `a100:8`."""
    match = re.fullmatch(r"(?:[^:,]+:)?([0-9]{1,18})", text.strip())
    return int(match[1]) if match else None


def expand_hostlist(text: str) -> list[str]:
    """The names that `scontrol show hostnames` prints, in its order."""
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]*\]", "", text)):
        raise _bad_hostlist(text, "its brackets do not pair up")
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        parts = re.split(r"\[(.*?)\]", entry, flags=re.S)
        choices = [_numbers(part, text) if index % 2 else [part] for index, part in enumerate(parts)]
        # With three or more brackets Slurm varies the last fastest, then the first, the second, and so on.
        order = [*reversed(range(len(parts) - 2)), *range(len(parts))[-2:]]
        for picked in itertools.product(*(choices[index] for index in order)):
            names.append("".join(part for _, part in sorted(zip(order, picked, strict=True))))
            if len(names) > MAX_HOSTS:
                raise _bad_hostlist(text, f"it passes the limit of {MAX_HOSTS:,} names")
    return names


def _numbers(ranges: str, hostlist: str) -> list[str]:
    numbers: list[str] = []
    for item in ranges.split(","):
        match = _RANGE.fullmatch(item.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise _bad_hostlist(hostlist, f"{item!r:.40} is not a number or a rising range")
        span = range(int(match[1]), int(match[2] or match[1]) + 1)
        if len(numbers) + len(span) > MAX_HOSTS:
            raise _bad_hostlist(hostlist, f"it passes the limit of {MAX_HOSTS:,} names")
        numbers += [str(number).zfill(len(match[1])) for number in span]
    return numbers


def _bad_hostlist(text: str, reason: str) -> UsageError:
    message = f"{text!r:.80} is not a host list: {reason}."
    return UsageError(Finding("invalid-value", message, "write it like gpu-[01-04,07]."))


def require_agreement(job: Job, given: Allocation, visible_gpus: int) -> None:
    """Refuse an allocation that the job cannot use as it stands."""
    findings = []
    wanted_nodes, procs = job.nodes_with_spares, job.cluster.procs_per_node
    if wanted_nodes and wanted_nodes != given.nodes:
        message = f"{job.nodes_text}, but Slurm started this on {given.nodes}."
        fix = f"use `#SBATCH --nodes={wanted_nodes}`, or remove cluster.nodes to take what Slurm gives."
        findings.append(job.finding("allocation-mismatch", "cluster.nodes", message, fix))
    tasks = given.tasks_per_node if given.node_rank is not None else 1
    if tasks > 1:
        message = f"Slurm started {tasks} tasks on a node. Each would start all of that node's ranks."
        fix = "use `#SBATCH --ntasks-per-node=1`, and remove any --ntasks from sbatch and srun."
        findings.append(Finding("slurm-tasks-per-node", message, fix))
    if job.cluster.device != "cpu":
        needed = procs or max(given.gpus_on_node or 0, given.gpus_per_node or 0, (given.gpus_per_task or 0) * tasks)
        if given.gpus_per_task and max(given.gpus_per_task, visible_gpus if tasks == 1 else 0) < needed:
            message = f"Slurm binds each task to {given.gpus_per_task} of its node's GPUs; the ranks need {needed}."
            fix = f"replace --gpus-per-task with `#SBATCH --gpus-per-node={needed}`, and remove any --gpu-bind."
            findings.append(Finding("slurm-gpu-binding", message, fix))
        elif given.gpus_per_node and given.gpus_per_node < needed and visible_gpus < needed:
            message = (
                f"cluster.procs_per_node is {needed}, but the job asked Slurm for {given.gpus_per_node} GPUs each."
            )
            fix = f"use `#SBATCH --gpus-per-node={needed}`."
            findings.append(job.finding("allocation-mismatch", "cluster.procs_per_node", message, fix))
    if findings:
        raise Failure(*findings)


def is_node_fault(finding: Finding) -> bool:
    return finding.code in _NODE_FAULTS and (finding.severity == "error" or finding.code == "slow-link")


def with_advice(findings: Sequence[Finding], procs_per_node: int, environ: Mapping[str, str]) -> list[Finding]:
    """Inside an allocation, add to each finding's fix the sbatch option that gets round it."""
    given = allocation(environ)
    if given is None:
        return list(findings)
    # Findings name hosts, and Slurm's node names are usually their short form.
    known = {name.split(".")[0].lower(): name for name in given.names}

    def blamed(finding: Finding) -> set[str]:
        names = {known[short] for node in finding.nodes if (short := node.split(".")[0].lower()) in known}
        return names if is_node_fault(finding) and len(names) < given.nodes else set()

    # sbatch keeps only its last --exclude, so each piece of advice lists the nodes of every finding that is as severe.
    excluded: dict[str, set[str]] = {"error": set(), "warning": set(), "info": set()}
    for finding in findings:
        excluded[finding.severity] |= blamed(finding)
    advised = []
    for finding in findings:
        advice = ""
        if blamed(finding):
            names = ",".join(sorted(excluded[finding.severity] | excluded["error"]))
            advice = f"Or submit again with --exclude={names} (in a job file, slurm.exclude)."
        elif finding.code == "gpu-unavailable":
            advice = f"Slurm must give each node its GPUs: `#SBATCH --gpus-per-node={procs_per_node}`."
        advised.append(replace(finding, fix=f"{finding.fix}\n{advice}".strip()))
    return advised
