"""What Slurm gave this process, read from the environment alone: containers often lack scontrol."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from mnlaunch.cluster.names import short_name
from mnlaunch.configs.sbatch import FIRST_PORT, PORT_COUNT
from mnlaunch.findings import Failure, Finding, UsageError
from mnlaunch.job.procs import on_node
from mnlaunch.job.schema import Job

MAX_HOSTS = 65536

_INTERACTIVE_STEP = "4294967290"  # the shell that salloc opens
_ENTRY = re.compile(r"(?:[^\s,\[\]]|\[[^\[\]]*\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
# Each release of Slurm spells this its own way: `gpu:per_task:1`, `gres/gpu=1`, `gres:gpu:a100:1`.
_GPUS_PER_TASK = re.compile(r"gpu(?::(?!single|m\w+_gpu)[^:=,]+)?[:=]([0-9]{1,9})(?:[,+]|$)")
# Faults that another node would not have. A wrong flag or a missing file follows the job wherever it goes.
_NODE_FAULTS = {
    "collective-failed",
    "compiler-missing",
    "disk-full",
    "gpu-unavailable",
    "gpu-unhealthy",
    "host-limit",
    "interface-missing",
    "interface-unreachable",
    "master-unreachable",
    "master-unresolvable",
    "mtu-blackhole",
    "node-missing",
    "path-missing",
    "path-unwritable",
    "peer-blocked",
    "slow-link",
    "storage-hung",
    "version-mismatch",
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
        """A master port that differs between jobs, and is the same on all of one job's nodes."""
        return FIRST_PORT + self.job_id % PORT_COUNT


def allocation(environ: Mapping[str, str]) -> Allocation | None:
    """The allocation that this process runs in, or None outside Slurm."""
    hostlist = _variable(environ, "STEP_NODELIST", "JOB_NODELIST", "NODELIST")
    names = _by_component(expand_hostlist(hostlist), environ)
    nodes = len(names) or _number(_variable(environ, "STEP_NUM_NODES", "JOB_NUM_NODES", "NNODES"))
    if not nodes:
        return None
    task_counts = _variable(environ, "STEP_TASKS_PER_NODE", "TASKS_PER_NODE", "NTASKS_PER_NODE")  # as in 2(x3),1
    return Allocation(
        job_id=_number(_variable(environ, "JOB_ID", "JOBID")) or 0,
        nodes=nodes,
        names=names,
        node_rank=_node_rank(environ, names) if _is_under_srun(environ) else None,
        tasks_per_node=max(map(int, re.findall(r"(?:^|,)([0-9]{1,9})", task_counts)), default=1),
        gpus_on_node=_number(_variable(environ, "GPUS_ON_NODE")),
        gpus_per_node=_number(_variable(environ, "GPUS_PER_NODE")),
        gpus_per_task=_gpus_per_task(environ),
    )


def _variable(environ: Mapping[str, str], *names: str) -> str:
    """The first of these variables that is set. The names lack their prefix, SLURM_."""
    for name in names:
        if value := environ.get(f"SLURM_{name}"):
            return value
    return ""


def _is_under_srun(environ: Mapping[str, str]) -> bool:
    """SLURM_NODEID does not tell: the batch script has one too, though it runs once."""
    if step := _variable(environ, "STEP_ID", "STEPID"):
        return step != _INTERACTIVE_STEP
    return environ.get("ENVIRONMENT") != "BATCH"


def _node_rank(environ: Mapping[str, str], names: Sequence[str]) -> int | None:
    # A heterogeneous step's list is sorted while SLURM_NODEID counts by component, so the list alone gives the rank.
    name = environ.get("SLURMD_NODENAME")
    if name in names:
        return names.index(name)
    return _number(_variable(environ, "NODEID", "PROCID"))


def _gpus_per_task(environ: Mapping[str, str]) -> int | None:
    binding = _variable(environ, "TRES_BIND") or environ.get("SLURMD_TRES_BIND", "")
    if found := _GPUS_PER_TASK.search(f"{_variable(environ, 'TRES_PER_TASK')},{binding}"):
        return int(found[1])
    return _number(_variable(environ, "GPUS_PER_TASK"))


def _by_component(names: Sequence[str], environ: Mapping[str, str]) -> tuple[str, ...]:
    """A heterogeneous job's first component goes first: its batch script runs there, and may have named the master."""
    components: dict[str, int] = {}
    for index in itertools.count():
        hostlist = environ.get(f"SLURM_JOB_NODELIST_HET_GROUP_{index}")
        if not hostlist:
            break
        components |= dict.fromkeys(expand_hostlist(hostlist), index)
    return tuple(sorted(names, key=lambda name: components.get(name, 0)))


def _number(text: str) -> int | None:
    """A count, which may follow a GPU type, as in `a100:8`."""
    match = re.fullmatch(r"(?:[^:,]+:)?([0-9]{1,18})", text.strip())
    return int(match[1]) if match else None


def expand_hostlist(text: str) -> list[str]:
    """The names that `scontrol show hostnames` prints, in its order."""
    outside_brackets = re.sub(r"\[[^\[\]]*\]", "", text)
    if "[" in outside_brackets or "]" in outside_brackets:
        raise _bad_hostlist(text, "its brackets do not pair up")
    names: list[str] = []
    for entry in _ENTRY.findall(text):
        for name in _expand_entry(entry, text):
            names.append(name)
            if len(names) > MAX_HOSTS:
                raise _bad_hostlist(text, f"it passes the limit of {MAX_HOSTS:,} names")
    return names


def _expand_entry(entry: str, hostlist: str) -> Iterator[str]:
    """The names that one entry stands for, such as rack[1-2]-gpu[01-04]."""
    parts = re.split(r"\[(.*?)\]", entry, flags=re.S)  # the contents of the brackets are at the odd positions
    brackets = list(range(1, len(parts), 2))
    choices = {position: _numbers(parts[position], hostlist) for position in brackets}
    # With three or more brackets Slurm varies the last fastest, then the first, the second, and so on.
    slowest_first = brackets[:-1][::-1] + brackets[-1:]
    for numbers in itertools.product(*(choices[position] for position in slowest_first)):
        for position, number in zip(slowest_first, numbers, strict=True):
            parts[position] = number
        yield "".join(parts)


def _numbers(ranges: str, hostlist: str) -> list[str]:
    """The numbers in one pair of brackets, such as 01-04,07, with their leading zeros."""
    numbers: list[str] = []
    for item in ranges.split(","):
        match = _RANGE.fullmatch(item.strip())
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise _bad_hostlist(hostlist, f"{item!r:.40} is not a number or a rising range")
        first = match[1]
        last = match[2] or first
        span = range(int(first), int(last) + 1)
        if len(numbers) + len(span) > MAX_HOSTS:
            raise _bad_hostlist(hostlist, f"it passes the limit of {MAX_HOSTS:,} names")
        numbers += [str(number).zfill(len(first)) for number in span]
    return numbers


def _bad_hostlist(text: str, reason: str) -> UsageError:
    message = f"{text!r:.80} is not a host list: {reason}."
    return UsageError(Finding("invalid-value", message, "write it like gpu-[01-04,07]."))


def require_agreement(job: Job, given: Allocation, visible_gpus: int) -> None:
    """Refuse an allocation that the job cannot use as it stands."""
    findings = []
    wanted_nodes = job.nodes_with_spares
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
        findings += _check_gpus(job, given, tasks, visible_gpus)
    if findings:
        raise Failure(*findings)


def _check_gpus(job: Job, given: Allocation, tasks: int, visible_gpus: int) -> list[Finding]:
    per_task = given.gpus_per_task or 0
    allocated = max(given.gpus_on_node or 0, given.gpus_per_node or 0, per_task * tasks)
    needed = on_node(job.cluster.procs_per_node or allocated, given.node_rank or 0)
    available_to_task = max(per_task, visible_gpus) if tasks == 1 else per_task
    if per_task and available_to_task < needed:
        message = f"Slurm binds each task to {per_task} of its node's GPUs; the ranks need {needed}."
        fix = f"replace --gpus-per-task with `#SBATCH --gpus-per-node={needed}`, and remove any --gpu-bind."
        return [Finding("slurm-gpu-binding", message, fix)]
    if given.gpus_per_node and given.gpus_per_node < needed and visible_gpus < needed:
        message = f"cluster.procs_per_node is {needed}, but the job asked Slurm for {given.gpus_per_node} GPUs each."
        fix = f"use `#SBATCH --gpus-per-node={needed}`."
        return [job.finding("allocation-mismatch", "cluster.procs_per_node", message, fix)]
    return []


def is_node_fault(finding: Finding) -> bool:
    """Whether the finding is a reason to do without the nodes that it names."""
    return finding.code in _NODE_FAULTS and (finding.severity == "error" or finding.code == "slow-link")


def with_advice(findings: Sequence[Finding], procs_per_node: int, environ: Mapping[str, str]) -> list[Finding]:
    """Inside an allocation, add to each finding's fix the sbatch option that gets round it."""
    given = allocation(environ)
    if given is None:
        return list(findings)
    # Findings name hosts, and Slurm's node names are usually their short form.
    slurm_names = {short_name(name): name for name in given.names}

    def to_exclude(finding: Finding) -> set[str]:
        if not is_node_fault(finding):
            return set()
        names = {slurm_names[host] for host in map(short_name, finding.nodes) if host in slurm_names}
        return names if len(names) < given.nodes else set()

    # sbatch keeps only its last --exclude, so each piece of advice lists the nodes of every finding that is as severe.
    excluded: dict[str, set[str]] = {"error": set(), "warning": set(), "info": set()}
    for finding in findings:
        excluded[finding.severity] |= to_exclude(finding)
    advised = []
    for finding in findings:
        advice = ""
        if to_exclude(finding):
            names = ",".join(sorted(excluded[finding.severity] | excluded["error"]))
            advice = f"Or submit again with --exclude={names} (in a job file, slurm.exclude)."
        elif finding.code == "gpu-unavailable":
            advice = f"Slurm must give each node its GPUs: `#SBATCH --gpus-per-node={procs_per_node}`."
        advised.append(replace(finding, fix=f"{finding.fix}\n{advice}".strip()))
    return advised
